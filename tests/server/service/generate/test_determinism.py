"""The promise, on real GPT-2 through real sockets: one seed, the same bits, whatever the load."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import TRANSPORTS, serving

REQUEST = {
    "prompt": "The meadow pipit is a small brown bird of open country. It nests on the ground, "
    "feeds on insects, and sings as it parachutes down from the sky. The meadow pipit is",
    "max_tokens": 40,
    "ignore_eos": True,
    "seed": 20,
    "temperature": 0.9,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "logprobs": 3,
}


def bits(reply):
    return reply["text"], reply["token_ids"], reply["logprobs"]


def in_a_crowd(server):
    """Strangers first, so that our request is the younger one when pages run out."""
    strangers = [[1000 + n] * (3 + 5 * n) for n in range(5)]
    with ThreadPoolExecutor(8) as pool:
        others = server.events(
            "/generate",
            {"prompts": strangers, "max_tokens": 40, "ignore_eos": True, "stream": True},
        )
        next(others)
        ours = [pool.submit(server.generate, transport, **REQUEST) for transport in TRANSPORTS]
        list(others)
        return [bits(future.result()) for future in ours]


@pytest.fixture(scope="module", autouse=True)
def alone(shared_server):
    """Taken before any test here puts the prompt in the prefix cache, whichever are selected."""
    reply = shared_server.generate(**REQUEST)
    assert reply["usage"]["cached_tokens"] == 0
    assert len(reply["logprobs"]) == 40
    return bits(reply)


def test_the_default_server_makes_the_promise(server):
    assert server.http.get("/info").json()["deterministic"] is True


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_from_the_prefix_cache(server, alone, transport):
    reply = server.generate(transport, **REQUEST)
    assert reply["usage"]["cached_tokens"] == 32
    assert bits(reply) == alone


def test_in_a_crowd(server, alone):
    assert in_a_crowd(server) == [alone] * 4


@pytest.mark.slow
def test_with_a_schema_in_a_crowd_and_preempted(server):
    word = {"type": ["string", "null"], "maxLength": 40}
    fields = {"name": word, "kind": {"enum": ["meadow pipit", "tree pipit"]}, "song": word}
    request = REQUEST | {"ignore_eos": False, "model": "gpt2"}
    request["json_schema"] = {"type": "object", "properties": fields, "required": list(fields)}
    alone = bits(server.generate(**request))
    with serving("openai-community/gpt2", "--step-tokens", 7, "--kv-cache-tokens", 128) as small:
        copies = request | {"prompt": None, "prompts": [REQUEST["prompt"]] * 6}
        assert [bits(reply) for reply in small.generate(**copies)["results"]] == [alone] * 6
        assert small.metric("preemptions_total") > 0


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "step_tokens"), [(1, 29), (3, 7)])
def test_preempted_with_other_chunks_and_threads(alone, threads, step_tokens):
    flags = ["--threads", threads, "--step-tokens", step_tokens, "--kv-cache-tokens", 224]
    with serving("openai-community/gpt2", *flags) as server:
        # Copies that outgrow the pool together, while no earlier reply can hurry one of them on.
        fields = REQUEST | {"prompt": None, "prompts": [REQUEST["prompt"]] * 6}
        assert [bits(reply) for reply in server.generate(**fields)["results"]] == [alone] * 6
        assert server.metric("preemptions_total") > 0
        assert in_a_crowd(server) == [alone] * 4
