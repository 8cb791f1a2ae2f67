"""Finding a model in a folder, in the cache, or on a hub, which is a mock on loopback here."""

import hashlib
import http.server
import subprocess
import threading

import pytest

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import locate
from tests.support.servers import PIPIT, clean_environment
from tests.support.tiny_models import tiny_model

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path):
    """Serves the folders under its `files` as org/NAME."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            *_, name, _, _, filename = ["", "", "", *self.path.split("/")]
            path = server.files / name / filename
            body = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if body else 404)
            if not body:
                missing = "EntryNotFound" if path.parent.exists() else "RepoNotFound"
                self.send_header("X-Error-Code", missing)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = tmp_path / "hub"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def pull(hub, model):
    environment = clean_environment(
        HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
        HF_HOME=str(hub.files.parent / "home"),
        HF_HUB_CACHE=str(hub.files.parent / "cache"),
        HF_HUB_OFFLINE="0",
        HF_TOKEN="",
    )
    return subprocess.run([*PIPIT, "pull", model], capture_output=True, text=True, env=environment)


def test_pull_fetches_the_shards_and_no_pickles(hub, tmp_path):
    tiny_model().save_pretrained(hub.files / "model", max_shard_size="100KB")
    (hub.files / "model" / "tokenizer.json").write_text("{}")
    wanted = {path.name for path in (hub.files / "model").iterdir()}
    (hub.files / "model" / "pytorch_model.bin").write_text("pickle")
    result = pull(hub, "org/model")
    assert result.returncode == 0, result.stderr
    [snapshot] = tmp_path.glob(f"cache/*/snapshots/{COMMIT}")
    assert {path.name for path in snapshot.iterdir()} == wanted


def test_pull_names_what_is_wrong(hub):
    (hub.files / "pickled").mkdir(parents=True)
    (hub.files / "pickled" / "config.json").write_text("{}")
    assert "safetensors only" in pull(hub, "org/pickled").stderr
    assert "no such folder or hub model" in pull(hub, "org/absent").stderr


def test_a_cached_model_needs_no_hub(gpt2_folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert locate("openai-community/gpt2") == gpt2_folder
    assert locate(f"openai-community/gpt2@{gpt2_folder.name}") == gpt2_folder


def test_paths_that_are_not_model_folders(tmp_path):
    with pytest.raises(CheckpointError, match="does not exist"):
        locate(str(tmp_path / "absent"))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CheckpointError, match="name the folder"):
        locate(str(tmp_path / "model.safetensors"))
