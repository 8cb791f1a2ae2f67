import pytest
from torch import nn

from pipit_model import export_classifier
from pipit_server.cli.main import main


@pytest.fixture
def inspected(capsys):
    """Runs the command, and gives the rest of each line by its first word."""

    def run(model):
        assert main(["inspect", str(model)]) == 0
        lines = map(str.split, capsys.readouterr().out.splitlines())
        return {words[0]: " ".join(words[1:]) for words in lines if words}

    return run


def test_a_3_4_2_mlp(inspected, tmp_path):
    module = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    lines = inspected(export_classifier(module, tmp_path, labels="ab"))
    assert lines["layers.0"] == "linear 4 x 3 4 16"
    assert (lines["total"], lines["float32"], lines["float16"]) == ("26", "104 B", "52 B")


def test_gpt2(inspected):
    lines = inspected("openai-community/gpt2")
    assert lines["blocks.0.feed_forward.up"] == "3072 x 768 3072 2,362,368"
    assert lines["total"] == "124,439,808"
    assert lines["float16"] == f"237.4 MiB {2 * 12 * 768 * 2:,}"
    # 12 bits and a head in 4, with their scales; each of the 144 heads has 3 scales a token.
    assert lines["int16"] == f"198.8 MiB {2 * 12 * 768 * 2 + 144 * 3 * 4:,}"


def test_resnet_50(inspected):
    lines = inspected("microsoft/resnet-50")
    assert lines["layers.0"] == "conv 64 x 3 x 7 x 7 64 x 112 x 112 9,408"
    assert lines["total"] == "25,557,032"


def test_the_bundled_model(inspected):
    assert inspected("digits")["total"] == f"{65 * 128 + 129 * 64 + 65 * 10:,}"
