"""`pipit generate`, `tokenize`, `classify` and `models`."""

import json
import os
import subprocess

import pytest

from tests.support.servers import PIPIT, clean_environment

GREEDY = ("--max-tokens", "8", "--temperature", "0")


def test_generate_reads_standard_input(run, server):
    url = f"grpc://{server.grpc_address}"
    done = run("pipit", "generate", *GREEDY, "--url", url, stdin="Hello, my name is\n")
    assert (done.returncode, done.stdout, done.stderr) == (0, " John. I'm a writer, and\n", "")


def test_generate_streams_and_ends_quietly_when_its_reader_leaves(server):
    command = [*PIPIT, "generate", "a a a a a a a a", "--temperature=0", "--max-tokens=1000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=clean_environment(PIPIT_URL=server.url), **pipes) as process:
        assert process.stdout.read(2) == b" a"
        assert server.metric("requests_running") == 1
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_generate_as_json_and_as_a_chat(pipit, server, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = server.generate(messages=chat, max_tokens=2, seed=3, logprobs=1)
    flags = ("--system", "Be brief.", "--max-tokens", 2, "--seed", 3, "--logprobs", 1, "--json")
    assert json.loads(pipit("generate", "Hi", *flags).out)["logprobs"] == expected["logprobs"]
    schema = tmp_path / "schema.json"
    schema.write_text('{"const": 42}')
    assert json.loads(pipit("generate", "Hi", "--model", "tiny", "--json-schema", schema).out) == 42


def test_escape_codes_do_not_reach_a_terminal(pipit, monkeypatch):
    command = ("generate", "Hi", "--model", "tiny", "--allowed-text", "\x1b[2J")
    assert pipit(*command).out == "\x1b[2J\n"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert pipit(*command).out == "\\x1b[2J\n"


def test_tokenize(pipit):
    assert pipit("tokenize", stdin="Hello world\r\n".encode("utf-16")).out == "15496 995\n"
    assert pipit("tokenize", "Hello world", "--pieces").out.splitlines()[1] == "    995  ' world'"
    assert json.loads(pipit("tokenize", "Hello world", "--json").out)["count"] == 2


def test_classify_goes_on_past_a_bad_file(pipit):
    done = pipit("classify", "absent.png", "cat.jpg", "-", "digit.csv", "--top-k", 1, stdin=b"1,2")
    assert done.code == 1
    cat, digit = done.out.splitlines()
    assert cat.startswith("cat.jpg: Egyptian cat 7")
    assert digit == "digit.csv: 3 100.0%"
    absent, short = done.err.splitlines()
    assert absent == "pipit: absent.png: No such file or directory"
    assert short.startswith("pipit: -: ")
    assert json.loads(pipit("classify", "digit.csv", "--json").out)["label"] == "3"


def test_models(pipit, guarded):
    tls = [f"--{name.replace('_', '-')}={path}" for name, path in guarded.tls.items()]

    def models(*arguments):
        return pipit("models", *arguments, "--url", guarded.url, *tls)

    assert models().err == "pipit: this server needs an API key: give it as --api-key KEY\n"
    os.environ["PIPIT_API_KEY"] = "user"
    assert "needs the admin key" in models("load", "digits").err
    assert models("load", "extra=digits", "--admin-key", "admin").code == 0
    assert models().out.splitlines()[-1].split()[:3] == ["extra", "mlp", "17,226"]
    os.environ["PIPIT_ADMIN_KEY"] = "admin"
    assert models("unload", "extra").out == "extra is unloaded\n"
    assert [m["name"] for m in json.loads(models("list", "--json").out)] == ["tiny", "markup"]
    with pytest.raises(SystemExit, match="2"):
        models("load")


def test_the_first_of_the_servers_keys_is_sent(pipit, guarded):
    tls = [f"--{name.replace('_', '-')}={path}" for name, path in guarded.tls.items()]
    os.environ["PIPIT_API_KEY"] = "user , another"
    for url in (guarded.url, f"grpcs://{guarded.grpc_address}"):
        assert pipit("tokenize", "Hello world", "--url", url, *tls).out == "15496 995\n"
        assert pipit("generate", "Hi", *GREEDY, "--url", url, *tls).code == 0


def test_a_failure_is_one_line(pipit, nobody):
    for arguments, words in [
        (("generate", "Hi", "--url", nobody.url), "is `pipit serve` running there?"),
        (("generate", "Hi", "--model", "gtp2"), "no model is named 'gtp2'; loaded: gpt2"),
        (("generate", "Hi", "--top-p", "7"), "`top_p` must be"),
        (("generate", "Hi", "--json-schema", "absent.json"), "cannot read absent.json"),
        (("generate", "Hi", "--json-schema", "digit.csv"), "digit.csv is not JSON"),
        (("generate",), "must not be empty"),
        (("tokenize", "Hi", "--url", "localhost"), "the URL must be like"),
        (("models", "unload", "gpt2"), "without --admin-key"),
    ]:
        done = pipit(*arguments)
        assert (done.code, done.out, done.err.count("\n")) == (1, "", 1)
        assert words in done.err
