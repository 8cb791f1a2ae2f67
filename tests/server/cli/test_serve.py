"""Starting `pipit serve`, and failing to."""

import re
import subprocess

import pytest
import torch

from pipit_server.cli.main import main
from pipit_server.config.options import OPTIONS
from tests.support.servers import PIPIT, clean_environment, serving


def failure(*arguments):
    """The one line with which the command gives up."""
    command = [*PIPIT, "serve", "--port", "0", "--grpc-port", "0", *map(str, arguments)]
    environment = clean_environment(HF_HUB_OFFLINE="1")
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_the_help_begins_with_the_everyday_flags_and_ends_with_tuning(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    usage, *sections = capsys.readouterr().out.split("\n\n")
    assert "--" not in usage
    groups = [flags for text in sections if (flags := re.findall(r"^  --([\w-]+)", text, re.M))]
    everyday, *_, tuning = groups
    assert {"host", "port", "dtype"} <= set(everyday) and len(everyday) < 10
    assert {"step-tokens", "kv-cache-tokens", "max-running"} <= set(tuning)
    listed = sorted(flag.replace("-", "_") for flags in groups for flag in flags)
    assert listed == sorted(["config", *OPTIONS])


def test_ports_in_use(server, tiny_folder):
    port = server.http.base_url.port
    assert f"127.0.0.1:{port}: Address already in use" in failure(tiny_folder, "--port", port)
    port = server.grpc_address.rpartition(":")[2]
    assert f"127.0.0.1:{port}: Address already in use" in failure(tiny_folder, "--grpc-port", port)


def test_a_mistyped_model():
    assert "cannot fetch openai-community/gtp2" in failure("openai-community/gtp2")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu(tiny_folder):
    assert "device cuda was asked for" in failure(tiny_folder, "--device", "cuda")


@pytest.mark.slow
def test_offline_with_a_borrowed_tokenizer_and_a_config_file(tiny_folder, tmp_path):
    weights = tmp_path / "checkpoint-500"
    weights.mkdir()
    for name in ("config.json", "model.safetensors"):
        (weights / name).symlink_to(tiny_folder / name)
    assert "--tokenizer openai-community/gpt2" in failure(weights)

    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}:")
    (tmp_path / "pipit.toml").write_text(
        "[models.mine]\nsource = 'checkpoint-500'\ntokenizer = 'openai-community/gpt2'\n"
        "chat_template = 'chat.jinja'\ncontext_length = 64\nmax_tokens = 3\ntemperature = 0\n"
    )
    with serving(
        "--config", tmp_path / "pipit.toml", environment={"HF_HUB_OFFLINE": "1"}
    ) as server:
        chat = server.generate(messages=[{"role": "user", "content": "Hello"}])
        plain = server.generate(prompt="Hello:", temperature=0, max_tokens=5)
        assert (chat["model"], chat["token_ids"]) == ("mine", plain["token_ids"][:3])
        assert server.post("/tokenize", {"text": ""})["max_model_len"] == 64
