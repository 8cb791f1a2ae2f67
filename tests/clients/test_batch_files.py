"""`pipit batch`."""

import json
import subprocess

import openai
import psutil
import pytest

from pipit_server.cli import CommandError
from pipit_server.cli.batch import files
from tests.support.encoder_cases import REAL_ENCODERS
from tests.support.servers import PIPIT, clean_environment, wait_until


def write(path, bodies):
    lines = (body if isinstance(body, bytes) else json.dumps(body).encode() for body in bodies)
    path.write_bytes(b"\n".join(lines))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def batch(command, tmp_path):
    def run(model, bodies, *flags):
        requests, out = write(tmp_path / "in.jsonl", bodies), tmp_path / "out.jsonl"
        ran = command("batch", model, requests, "--out", out, "--device", "cpu", *flags)
        assert ran.code == 0, ran.err
        assert not files.mark_of(out).exists()
        return read(out), ran.err

    return run


def test_each_line_gets_the_servers_reply_or_its_own_error(batch, tiny_folder, server):
    good = [
        {"prompt": "Hello", "max_tokens": 40, "seed": 1, "top_k": 5},
        {"prompt": [1, 2, 3], "max_tokens": 2, "temperature": 0, "logprobs": 2},
        {"prompt": "a\u2028b", "regex": "[a-z]{3}", "seed": 2, "stream": True},
    ]
    bad = {
        b"{oops": "the line is not valid JSON",
        b"[1]": "the line must be a JSON object",
        b'{"prompt": "caf\xe9"}': "save the file as UTF-8",
        b'{"id": "x", "prompt": "a", "top_p": 7}': "top_p",
    }
    same = [{"id": [n], "prompt": "a", "max_tokens": 8.0, "seed": None} for n in range(20)]
    replies, log = batch(tiny_folder, [*good, *bad, b" ", *same], "--seed", 3)

    for body, reply in zip(good, replies, strict=False):
        expected = server.generate(model="tiny", **body | {"stream": False})
        for name in ("text", "token_ids", "logprobs", "finish_reason"):
            assert reply.get(name) == expected.get(name)
    for cause, reply in zip(bad.values(), replies[3:7], strict=True):
        assert cause in reply["error"]["message"]
    assert [reply["error"]["line"] for reply in replies[3:7]] == [4, 5, 6, 7]
    assert "line 4: the line is not valid JSON" in log
    assert "\r" not in log  # no progress bar, since this is no terminal
    assert [reply["id"] for reply in replies[6:]] == ["x", *([n] for n in range(20))]
    assert len({reply["text"] for reply in replies[7:]}) == 20
    again = server.generate(model="tiny", prompt="a", max_tokens=8, seed=replies[-1]["seed"])
    assert again["text"] == replies[-1]["text"]
    assert "Lines: 27." in log
    assert "Errors in this run: 4" in log


@pytest.mark.slow
def test_other_kinds_of_model(batch, encoders):
    [embedded, refused], _ = batch(REAL_ENCODERS["minilm"], [{"id": 1, "inputs": "A bird"}, {}])
    expected = encoders.post("/embed", {"model": "minilm", "inputs": "A bird"})
    assert embedded == {"id": 1, "embeddings": expected}
    assert "inputs" in refused["error"]["message"]

    rows = {"features": [list(range(16)) * 4]}
    [classified], _ = batch("digits", [rows], "--overwrite")
    assert (
        classified["results"] == encoders.post("/classify", {"model": "digits", **rows})["results"]
    )


@pytest.mark.slow
def test_a_killed_run_goes_on_to_the_same_file(command, tiny_folder, tmp_path):
    bodies = [{"prompt": f"Line {n}", "max_tokens": 1 + n % 40} for n in range(200)]
    requests = write(tmp_path / "in.jsonl", bodies)
    whole, out = tmp_path / "whole.jsonl", tmp_path / "out.jsonl"
    start = ["batch", tiny_folder, requests, "--device", "cpu", "--seed", 1, "--out"]
    assert command(*start, whole).code == 0

    slowly = [*PIPIT, *map(str, [*start, out, "--max-running", 1])]
    with subprocess.Popen(slowly, env=clean_environment()) as process:
        try:
            wait_until(lambda: process.poll() is not None or (out.exists() and out.stat().st_size))
            [worker] = psutil.Process(process.pid).children()
        finally:
            process.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert out.stat().st_size < whole.stat().st_size
    with out.open("ab") as file:
        file.write(b'{"text": "half a li')

    resumed = command(*start, out)
    assert "Going on after" in resumed.err
    assert out.read_bytes() == whole.read_bytes()
    assert "--overwrite replaces it" in command(*start, out).err


@pytest.mark.slow
def test_a_file_for_openais_batch_api(batch, tiny_folder, server):
    body = {"model": "gpt-4o-mini", "prompt": "A wren", "max_tokens": 3, "seed": 1}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    wrong = [line | {"body": body | {"top_p": 7}}, line | {"url": "/admin"}, line | {"body": []}]
    [good, *refused], log = batch(tiny_folder, [line, *wrong])
    assert (good["custom_id"], good["response"]["status_code"], good["error"]) == ("a", 200, None)
    [choice] = openai.types.Completion.model_validate(good["response"]["body"]).choices
    assert choice.text == server.generate(**body | {"model": "tiny"})["text"]
    assert [(r["response"]["status_code"], r["error"]["param"]) for r in refused] == [
        (400, param) for param in ("top_p", "url", "url")
    ]
    assert "Errors in this run: 3" in log


def test_another_run_never_adds_to_an_unfinished_file(tmp_path):
    requests, out = write(tmp_path / "in.jsonl", [{}]), tmp_path / "out.jsonl"

    def begin(seed):
        with files.open_output(requests, out, {"seed": seed}, False) as (file, _):
            file.write(b"{}\n")
            with pytest.raises(CommandError, match="another run is writing"):
                files.open_output(requests, out, {"seed": seed}, True).__enter__()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        begin(1)
    write(requests, [{}, {}])
    with pytest.raises(CommandError, match="begun with another seed and input"):
        begin(2)
    assert out.read_bytes() == b"{}\n"
    with pytest.raises(CommandError, match="not the input"):
        files.check_paths(requests, requests, overwrite=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, ending):
    (path := tmp_path / "in.jsonl").write_bytes(f'{{"é": 1}}{ending * 2}{{}}'.encode(encoding))
    assert list(files.read_lines(path)) == [(1, 1, '{"é": 1}'), (3, 2, "{}")]


@pytest.mark.parametrize(
    ("value", "indent", "form"),
    [
        ([{"prompt": "a"}] * 3, 2, "array"),
        ([{"prompt": "a"}], None, "array"),
        ({"prompt": "a"}, 2, "lines"),
    ],
)
def test_ordinary_json_gets_one_message(command, tiny_folder, tmp_path, value, indent, form):
    (requests := tmp_path / "in.json").write_text(json.dumps(value, indent=indent))
    ran = command("batch", tiny_folder, requests, "--out", tmp_path / "out.jsonl")
    [message] = ran.err.splitlines()
    assert ran.code == 1 and f"{form}, and a batch needs one object on each line" in message
    assert list(tmp_path.iterdir()) == [requests]
