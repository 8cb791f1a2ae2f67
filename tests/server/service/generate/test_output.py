"""The text that comes out, whole and streamed."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted_model import EOS, POISON, cue
from tests.support.servers import TRANSPORTS, Refused, join


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("stop", "text", "tokens", "finish"),
    [
        ("bc", "a", 2, "stop"),
        ("\n", "abcde?", 3, "stop"),
        ("fX", "abcde?\nf", 4, "length"),
        (["d", "bcd"], "a", 2, "stop"),
        ("f", "abcde?\n", 4, "stop"),
        (["!", "!a"], "abcde?\nf", 4, "length"),  # the prompt is "!"
    ],
)
def test_stop_strings(server, transport, stop, text, tokens, finish):
    reply = server.generate(
        transport, model="scripted", prompt=cue(1), max_tokens=4, stop=stop, logprobs=0
    )
    assert (reply["text"], reply["finish_reason"]) == (text, finish)
    counts = len(reply["token_ids"]), len(reply["logprobs"]), reply["usage"]["completion_tokens"]
    assert counts == (tokens,) * 3


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_empty_stop_string_is_refused(server, transport):
    with pytest.raises(Refused, match=r"invalid_request.*stop.*empty"):
        server.generate(transport, model="scripted", prompt=cue(1), stop="")


def test_stop_tokens_and_ignoring_eos(server):
    how = {"model": "scripted", "prompt": cue(11), "max_tokens": 3, "ignore_eos": True}
    reply = server.generate(**how)
    assert (reply["text"], reply["token_ids"][1], reply["finish_reason"]) == ("abcd", EOS, "length")
    reply = server.generate(**how, stop_token_ids=reply["token_ids"][2:])
    assert (reply["text"], reply["finish_reason"]) == ("ab", "stop")


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("tokens", "text"), [(2, "\U0001f600"), (1, "\ufffd")])
def test_a_character_in_two_tokens(server, transport, tokens, text):
    reply = server.generate(transport, model="scripted", prompt=cue(5), max_tokens=tokens)
    assert (reply["text"], reply["token_ids"]) == (text, [47249, 222][:tokens])


def test_each_event_is_one_line_of_ascii(server):
    body = {"model": "scripted", "prompt": cue(8), "max_tokens": 3, "stream": True}
    response = server.http.post("/generate", json=body, headers={"Accept-Encoding": "gzip"})
    assert response.headers["x-accel-buffering"] == "no"
    assert response.headers["content-type"].startswith("text/event-stream")
    assert "content-encoding" not in response.headers
    lines = filter(None, response.content.decode("ascii").splitlines())
    assert join([json.loads(line[6:]) for line in lines])["text"] == "\u2028\u0085!"


def test_logprobs_are_the_models_own_and_finite(server):
    body = {"prompt": "Hello, my name is", "max_tokens": 1, "top_k": 1, "logprobs": 5}
    content = server.http.post("/generate", json=body | {"temperature": 0.1}).content
    [entry] = json.loads(content, parse_constant=pytest.fail)["logprobs"]
    assert (entry["id"], entry["text"]) == (1757, " John")
    assert entry["logprob"] == pytest.approx(-4.6, abs=0.05)
    assert entry["top"][0] == {key: entry[key] for key in ("id", "text", "logprob")}
    logprobs = [rival["logprob"] for rival in entry["top"]]
    assert (len(logprobs), logprobs) == (5, sorted(logprobs, reverse=True))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_nan_logits_fail_that_request_alone(server, transport):
    how = {"model": "scripted", "max_tokens": 4}
    before = server.metric("requests_total", model="scripted", outcome="internal")
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(server.generate, prompt=cue(1), **how) for _ in range(4)]
        with pytest.raises(Refused, match=r"internal.*not finite"):
            server.generate(transport, prompt=[POISON], **how)
    assert {other.result()["text"] for other in others} == {"abcde?\nf"}
    assert server.metric("requests_total", model="scripted", outcome="internal") == before + 1


def test_a_failure_in_mid_stream_is_a_last_event(server):
    body = {"model": "scripted", "prompt": cue(14), "max_tokens": 4, "stream": True}
    received = []
    with pytest.raises(Refused, match="200 internal"):
        for event in server.events("/generate", body):
            received += event["token_ids"]
    assert (len(received), received[-1]) == (3, POISON)


def test_several_prompts_are_answered_as_if_sent_alone(server):
    prompts, how = ["One", [1, 2, 3], "Three"], {"model": "tiny", "max_tokens": 9, "seed": 4}
    alone = [server.generate(prompt=prompt, **how)["text"] for prompt in prompts]
    assert [reply["text"] for reply in server.generate(prompts=prompts, **how)["results"]] == alone
    events = list(server.events("/generate", how | {"prompts": prompts, "stream": True}))
    assert [join([e for e in events if e["index"] == i])["text"] for i in range(3)] == alone


def test_unseeded_copies_differ_and_report_seeds_that_repeat_them(server):
    replies = server.generate(model="tiny", prompts=["a"] * 8, max_tokens=8)["results"]
    assert len({reply["text"] for reply in replies}) == 8
    for reply in replies:
        assert reply["seed"] < 2**53
        again = server.generate(model="tiny", prompt="a", max_tokens=8, seed=reply["seed"])
        assert again["text"] == reply["text"]


def test_special_token_text_is_parsed_unless_told_not_to(server):
    how = {"model": "tiny", "prompt": "<|endoftext|>", "max_tokens": 1}
    assert server.generate(**how)["usage"]["prompt_tokens"] == 1
    assert server.generate(**how, parse_special=False)["usage"]["prompt_tokens"] == 7


def test_a_chat_goes_to_the_first_model_with_a_template_on_every_transport(server):
    how = {"messages": [{"role": "user", "content": "Capital of France?"}], "temperature": 0}
    replies = [server.generate(transport, **how) for transport in TRANSPORTS]
    assert {(reply["model"], reply["text"], reply["finish_reason"]) for reply in replies} == {
        ("smol", "The capital of France is Paris.", "stop")
    }
    counted = server.post("/tokenize", {"messages": how["messages"]})
    assert counted["count"] == replies[0]["usage"]["prompt_tokens"]
