"""Finding a model in a folder, in the cache, or on a hub, which is a mock on loopback here."""

import subprocess

import pytest

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import locate
from pipit_server.kinds import checkpoint_type, open_checkpoint
from tests.support.mock_hub import mock_hub
from tests.support.servers import PIPIT, clean_environment
from tests.support.tiny_models import tiny_model


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "home") as hub:
        yield hub


def pull(hub, model):
    environment = clean_environment(**hub.environment)
    return subprocess.run([*PIPIT, "pull", model], capture_output=True, text=True, env=environment)


def test_pull_fetches_the_shards_and_no_pickles(hub, tmp_path):
    folder = tmp_path / "model"
    tiny_model().save_pretrained(folder, max_shard_size="100KB")
    (folder / "tokenizer.json").write_text("{}")
    wanted = {path.name for path in folder.iterdir()}
    (folder / "pytorch_model.bin").write_text("pickle")
    hub.publish("org/model", folder)
    result = pull(hub, "org/model")
    assert result.returncode == 0, result.stderr
    [snapshot] = hub.cache.glob(f"*/snapshots/{hub.heads['org/model']}")
    assert {path.name for path in snapshot.iterdir()} == wanted


def test_the_template_for_tools_is_fetched(hub, tmp_path):
    tiny_model().save_pretrained(folder := tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / (name := "additional_chat_templates/tool_use.jinja")).write_text("{{ tools }}")
    hub.publish("org/model", folder)
    assert (locate("org/model", checkpoint_type) / name).read_text() == "{{ tools }}"


def test_pull_names_what_is_wrong(hub, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    hub.publish("org/pickled", tmp_path)
    assert "safetensors only" in pull(hub, "org/pickled").stderr
    assert "no such folder or hub model" in pull(hub, "org/absent").stderr


def test_a_model_with_only_pickles_leads_to_its_conversion(hub, tmp_path):
    tiny_model().save_pretrained(folder := tmp_path / "model")
    hub.publish("org/old", folder, "refs/pr/7")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.publish("org/old", folder)
    with pytest.raises(CheckpointError, match="name org/old@refs/pr/N"):
        locate("org/old", checkpoint_type)
    converted = locate("org/old@refs/pr/7", checkpoint_type)
    assert (converted / "model.safetensors").exists()
    hub.faults["*"] = "hang up"
    assert locate("org/old@refs/pr/7", checkpoint_type) == converted


def test_a_cached_model_needs_no_hub(gpt2_folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert locate("openai-community/gpt2", checkpoint_type) == gpt2_folder
    assert locate(f"openai-community/gpt2@{gpt2_folder.name}", checkpoint_type) == gpt2_folder


def test_paths_that_are_not_model_folders(tmp_path):
    with pytest.raises(CheckpointError, match="does not exist"):
        locate(str(tmp_path / "absent"), checkpoint_type)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CheckpointError, match="name the folder"):
        locate(str(tmp_path / "model.safetensors"), checkpoint_type)


def test_gguf_is_named_with_what_to_give_instead(hub, tmp_path):
    (folder := tmp_path / "quantised").mkdir()
    (file := folder / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    hub.publish("org/model-GGUF", folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    hub.publish("org/with-config", folder)
    (folder / "config.json").unlink()
    on_the_hub = "org/model-GGUF", "org/with-config", "org/model-GGUF:Q4_K_M", "org/x/model.gguf"
    for source in (file, folder, *on_the_hub):
        with pytest.raises(CheckpointError, match=r"is in GGUF.*original model.*--dtype int4"):
            open_checkpoint(str(source))
    assert {name for _, name in hub.requests} == {""}  # only the lists of files


def test_an_unknown_model_without_a_type_is_refused_before_its_weights(hub, tmp_path):
    tiny_model().save_pretrained(folder := tmp_path / "model")
    (folder / "config.json").write_text('{"d_model": 768, "vocab_size": 50277}')
    hub.publish("org/model", folder)
    with pytest.raises(CheckpointError, match="`model_type` is missing"):
        locate("org/model", checkpoint_type)
    assert "model.safetensors" not in {name for _, name in hub.requests}
