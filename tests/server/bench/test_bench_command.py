import argparse
import json
import socket
import subprocess
import sys
import threading

import pytest

from pipit_server.bench.errors import BenchError
from pipit_server.cli.bench import add_arguments


def bench(*arguments):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    args = parser.parse_args(arguments)
    args.run(args)


@pytest.mark.parametrize(
    ("name", "requests", "prompt", "output"),
    [
        ("solo", 3, (32, 32), (128, 128)),
        ("few", 8, (16, 128), (32, 128)),
        ("crowd", 32, (16, 128), (32, 128)),
        ("long", 8, (768, 768), (8, 8)),
        ("prefix", 32, (520, 536), (32, 32)),
        ("deep", 1, (6000, 6000), (128, 128)),
    ],
)
def test_workload_sends_its_sizes_and_counts_them(server, capsys, name, requests, prompt, output):
    bench("--url", server.url, name, "--json")
    assert len(server.bodies) == requests
    for body in server.bodies:
        assert prompt[0] <= len(body["prompt"]) <= prompt[1]
        assert output[0] <= body["max_tokens"] <= output[1]
        assert (body["temperature"], body["top_k"], body["top_p"]) == (0.8, 40, 0.95)
        assert body["ignore_eos"] and body["stream"] and "model" not in body
    figures = json.loads(capsys.readouterr().out)
    assert figures["output_tokens"] == sum(body["max_tokens"] for body in server.bodies)
    assert figures["prompt_tokens"] == sum(len(body["prompt"]) for body in server.bodies)
    for kind in ("prompt", "output"):
        rate = figures[f"{kind}_tokens"] / figures["seconds"]
        assert figures[f"{kind}_tokens_per_second"] == pytest.approx(rate, rel=0.1)


def test_task_times_only_new_chats_after_the_earlier_ones_and_lets_them_end(server, capsys):
    def answer(exchange):
        exchange.begin()
        exchange.event(choices=[{"delta": {"role": "assistant"}}])
        exchange.tokens(5)
        exchange.end(5)

    server.answer = answer
    bench("--url", server.url, "task", "--json")
    systems, users = zip(*(body["messages"] for body in server.bodies), strict=True)
    assert len({message["content"] for message in users}) == len(users) == 69
    assert len({message["content"] for message in systems[-3:]}) == 3
    assert {exchange.path for exchange in server.seen[1:]} == {"/v1/chat/completions"}
    assert not any("ignore_eos" in body for body in server.bodies)
    figures = json.loads(capsys.readouterr().out)
    assert (figures["requests"], figures["output_tokens"]) == (9, 45)


def test_prefix_prompts_share_512_tokens_and_then_differ(server):
    bench("--url", server.url, "prefix")
    assert len({tuple(body["prompt"][:512]) for body in server.bodies}) == 1
    assert len({tuple(body["prompt"][512:]) for body in server.bodies}) == 32


def test_half_of_the_natural_prompts_end_by_repeating_themselves(server):
    bench("--url", server.url, "natural")
    prompts = [body["prompt"] for body in server.bodies]
    assert [prompt.count(prompt[-25:]) for prompt in prompts] == [1, 2] * 3


@pytest.mark.parametrize("name", ["solo", "natural"])
def test_the_seed_decides_the_prompts(server, name):
    def sent(*seed):
        server.seen.clear()
        bench("--url", server.url, name, *seed)
        return [body["prompt"][:12] for body in server.bodies]

    first = sent("--seed", "1")
    assert sent("--seed", "1") == first
    assert not any(start in first for start in sent("--seed", "2"))
    assert sent() != sent()


def test_160_clients_are_connected_at_once(server):
    everyone = threading.Barrier(160, timeout=60)

    def answer(exchange):
        everyone.wait()
        exchange.complete()

    server.answer = answer
    bench("--url", server.url, "long", "--clients", "160")
    assert len(server.bodies) == 320


def test_stall_sends_long_prompts_only_while_every_stream_runs(server, capsys):
    streaming, streams_seen_by_long_prompts = [], []
    long_prompts_done = threading.Event()

    def answer(exchange):
        if len(exchange.body["prompt"]) == 768:
            streams_seen_by_long_prompts.append(len(streaming))
            exchange.complete()
            if len(streams_seen_by_long_prompts) == 8:
                long_prompts_done.set()
            return
        exchange.begin()
        streaming.append(exchange)
        exchange.tokens(1)
        long_prompts_done.wait(60)
        exchange.tokens(127)
        exchange.end(128)

    server.answer = answer
    bench("--url", server.url, "stall", "--json")
    assert streams_seen_by_long_prompts == [4] * 8
    assert json.loads(capsys.readouterr().out)["output_tokens"] == 4 * 128 + 8 * 8


@pytest.mark.parametrize("suffix", ["/api", "/api/v1/", "/api/v1/completions"])
def test_path_model_and_key_reach_the_server(server, suffix):
    bench("--url", server.url + suffix, "solo", "--model", "m", "--api-key", "k")
    sent = {(one.path, one.body["model"], one.headers["Authorization"]) for one in server.seen}
    assert sent == {("/api/v1/completions", "m", "Bearer k")}


def test_the_first_key_of_the_variable_is_sent(server, monkeypatch):
    monkeypatch.setenv("PIPIT_API_KEY", "a,b")
    bench("--url", server.url, "solo")
    assert {one.headers["Authorization"] for one in server.seen} == {"Bearer a"}


def test_table_has_a_row_for_each_default_workload(server, capsys):
    bench("--url", server.url, "--seed", "7", "--requests", "2")
    seed, header, *rows = capsys.readouterr().out.splitlines()
    assert seed == "seed 7" and "between tokens" in header
    assert [row.split()[0] for row in rows] == ["solo", "crowd", "long", "prefix", "natural"]


@pytest.mark.parametrize("name", ["solo", "stall"])
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda e: e.reply(429, '{"error": {"message": "too\\nbusy"}}'), "HTTP 429: too busy$"),
        (lambda e: e.reply(502, "Bad gateway"), "HTTP 502: Bad gateway"),
        (lambda e: e.reply(200, "{}"), "asked for a stream of events and got application/json"),
        (lambda e: (e.begin(), e.tokens(5), e.end(5)), "asked for 128 tokens and got 5"),
        (lambda e: (e.begin(), e.end(128)), "counted 128 tokens but streamed none"),
        (lambda e: (e.begin(), e.event(error={"message": "no room"})), "in an error: no room"),
        (lambda e: (e.begin(), e.tokens(5)), "cut short"),
        (lambda e: (e.begin(), e.tokens(128), e.chunk("")), "without a token count"),
        (lambda e: (e.begin(), e.chunk("data: oops\n\n")), "not a JSON object"),
        (lambda e: None, "cut short or is not HTTP"),
    ],
)
def test_a_bad_reply_fails_the_run_and_prints_no_figure(server, capsys, name, answer, message):
    server.answer = answer
    with pytest.raises(BenchError, match=message):
        bench("--url", server.url, name)
    assert capsys.readouterr().out == ""


def test_a_refusal_stops_the_run_at_once(server):
    server.answer = lambda exchange: exchange.reply(401, '{"error": "wrong key"}')
    with pytest.raises(BenchError, match="HTTP 401: wrong key"):
        bench("--url", server.url, "solo")
    assert len(server.bodies) == 1


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(BenchError, match="did not finish a request within 1 s"):
            bench("--url", url, "--timeout", "1")


def test_a_server_that_is_down_is_one_line():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(BenchError) as raised:
            bench("--url", f"http://{address}")
    assert str(raised.value) == f"cannot connect to {address}: Connection refused"


def test_bad_arguments_are_named_before_any_load(server, capsys):
    with pytest.raises(BenchError, match="unknown workload 'crwod'; choose from solo, few, crowd"):
        bench("--url", server.url, "solo", "crwod")
    with pytest.raises(BenchError, match="must look like http://HOST:PORT"):
        bench("--url", server.url.removeprefix("http://"))
    with pytest.raises(BenchError, match="is not a URL"):
        bench("--url", server.url + "x")
    with pytest.raises(BenchError, match="API key must be printable"):
        bench("--url", server.url, "--api-key", "key\n")
    with pytest.raises(SystemExit):
        bench("--url", server.url, "--clients", "0")
    assert "--clients: must be a whole number of at least 1" in capsys.readouterr().err
    assert server.seen == []


def test_the_load_generator_imports_only_the_standard_library():
    script = (
        "import sys; before = set(sys.modules); import pipit_server.bench.driver; "
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(imported) - sys.stdlib_module_names == {"pipit_server"}
