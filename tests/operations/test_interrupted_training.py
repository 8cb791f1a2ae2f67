"""A signal while `pipit train` writes leaves a whole classifier, and nothing beside it."""

import signal
import subprocess
import sys

import pytest

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint

pytestmark = pytest.mark.slow

# The real command, which is sent the signal as it writes in, or removes, its scratch folder.
SIGNALLED = """
import os, sys
from pipit_server.cli.main import main

moment, number, *arguments = sys.argv[1:]

def on_event(event, details):
    if event == moment and ".pipit-" in str(details[0]):
        os.kill(os.getpid(), int(number))

sys.addaudithook(on_event)
sys.exit(main(arguments))
"""


@pytest.mark.parametrize(
    ("moment", "number"), [("open", signal.SIGTERM), ("shutil.rmtree", signal.SIGHUP)]
)
def test_no_scratch_folder_is_left(tmp_path, moment, number):
    (tmp_path / "t.csv").write_text("x,y\n" + "1.5,a\n2.5,b\n" * 10)
    command = [sys.executable, "-c", SIGNALLED, moment, str(number.value), "train", "mlp", "t.csv"]
    flags = ["--label", "y", "--out", "out", "--epochs", "1"]
    done = subprocess.run(
        command + flags,
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # nohup would ignore it
    )
    assert done.returncode == -number
    assert {path.name for path in tmp_path.iterdir()} == {"t.csv", "out"}
    assert list(ClassifierCheckpoint.open(tmp_path / "out").labels) == ["a", "b"]
