"""The fields that llama.cpp and vLLM add to OpenAI's, and those that agents send unasked."""

import pytest

from tests.support.servers import Refused

ASK = [{"role": "user", "content": "Is it raining?"}]
BODIES = {
    "/v1/completions": {"prompt": "It is", "max_tokens": 4},
    "/v1/chat/completions": {"messages": ASK, "max_tokens": 4},
    "/v1/responses": {"input": ASK, "max_output_tokens": 4},
    "/v1/messages": {"messages": ASK, "max_tokens": 4},
}
BABBLING = {"model": "babbler", "seed": 1}
# A value that changes nothing in those servers, and one that changes their reply.
REFUSED = {
    "adaptive_target": (-1, 0.5),
    "allowed_token_ids": (None, [5]),
    "bad_words": ([], ["a"]),
    "dry_multiplier": (0.0, 0.8),
    "dynatemp_range": (0.0, 0.5),
    "grammar": ("", 'root ::= "a"'),
    "include_reasoning": (True, False),
    "include_stop_str_in_output": (False, True),
    "logits_processors": ([], ["a.B"]),
    "logprob_token_ids": (None, [5]),
    "lora": ([], [{"id": 0, "scale": 0.5}]),
    "min_keep": (0, 5),
    "min_tokens": (0, 3),
    "mirostat": (0, 2),
    "n_cmpl": (1, 2),
    "n_indent": (0, 4),
    "n_probs": (0, 3),
    "post_sampling_probs": (False, True),
    "prompt_embeds": (None, "AAAA"),
    "reasoning_format": ("auto", "none"),
    "repeat_last_n": (-1, 8),
    "repeat_penalty": (1.0, 1.1),
    "repetition_detection": (None, {"max_pattern_size": 2}),
    "response_fields": ([], ["content"]),
    "return_token_ids": (False, True),
    "return_tokens_as_token_ids": (False, True),
    "samplers": (None, ["temperature"]),
    "skip_special_tokens": (True, False),
    "t_max_predict_ms": (-1, 100),
    "top_n_sigma": (-1.0, 1.0),
    "typical_p": (1.0, 0.9),
    "vllm_xargs": ({}, {"a": 1}),
    "watermarking": (False, True),
    "xtc_probability": (0.0, 0.5),
}
# These only tune what is off, or concern speed and caching.
IDLE = {"dry_base": 1.75, "xtc_threshold": 0.1, "mirostat_tau": 5.0, "cache_prompt": True}
UNSET = {"n_predict": -1, "top_p": -1, "stop": ""}


def written(server, path, **fields):
    reply = server.post(path, BABBLING | BODIES[path] | fields)
    return reply.get("choices") or reply.get("content") or reply["output"][0]["content"]


@pytest.mark.parametrize("path", BODIES)
def test_each_is_refused_by_name_unless_it_changes_nothing(agents, path):
    neutral = {name: value for name, (value, _) in REFUSED.items()}
    assert written(agents, path, **neutral, **IDLE, **UNSET) == written(agents, path)
    for name, (_, value) in REFUSED.items():
        response = agents.http.post(path, json=BABBLING | BODIES[path] | {name: value})
        assert (response.status_code, f"`{name}`" in response.text) == (400, True), name


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_those_that_are_honoured(agents, path):
    assert written(agents, path, n_predict=2) == written(agents, path, max_tokens=2)
    assert written(agents, path, seed=-1) != written(agents, path, seed=-1)
    assert written(agents, path, repeat_last_n=64) == written(agents, path)
    for fields in ({"repeat_last_n": 64, "presence_penalty": 1}, {"n_predict": 10**6}):
        response = agents.http.post(path, json=BABBLING | BODIES[path] | fields)
        assert response.json()["error"]["param"] == next(iter(fields))


@pytest.mark.parametrize("name", ["n_predict", "max_tokens"])
def test_minus_one_lifts_the_default_limit(agents, name):
    endless = {"prompt": [5] * 1000, "ignore_eos": True, name: -1}
    assert agents.post("/v1/completions", BABBLING | endless)["usage"]["total_tokens"] == 1024


def thoughts(server, **fields):
    body = {"model": "agent", "messages": ASK, "temperature": 0, "max_tokens": 40} | fields
    return server.post("/v1/chat/completions", body)["choices"][0]["message"].get("reasoning") or ""


def test_thinking_budgets(agents):
    def tokens(path, **fields):
        body = {"model": "agent", "messages": ASK, "temperature": 0, "max_tokens": 40} | fields
        usage = agents.post(path, body)["usage"]
        return usage.get("completion_tokens") or usage["output_tokens"]

    as_anthropic = tokens("/v1/messages", thinking={"type": "enabled", "budget_tokens": 1})
    path = "/v1/chat/completions"
    for name in ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"):
        assert (
            tokens(path, **{name: -1}) == tokens(path) != tokens(path, **{name: 1}) == as_anthropic
        )
        assert not thoughts(agents, **{name: 0})


def test_switches_that_agents_send_to_every_model(agents):
    whole, as_pi = thoughts(agents), {"enable_thinking": True, "preserve_thinking": True}
    assert whole and thoughts(agents, chat_template_kwargs=as_pi) == whole
    assert thoughts(agents, chat_template_kwargs=as_pi | {"reasoning_effort": "high"}) == whole
    assert not thoughts(agents, chat_template_kwargs=as_pi | {"enable_thinking": False})
    assert not thoughts(agents, chat_template_kwargs={"reasoning_effort": "none"})


def test_between_tools_is_thinking_turned_off(agents):
    def content(kind):
        fields = {"model": "agent", "temperature": 0, "thinking": {"type": kind}}
        return written(agents, "/v1/messages", **fields)

    assert content("between_tools") == content("disabled") != content("adaptive")


def test_langchains_typical_p_is_explained(agents):
    response = agents.http.post("/", json={"inputs": "a", "parameters": {"typical_p": 0.95}})
    assert "HuggingFaceEndpoint(typical_p=None)" in response.json()["error"]


@pytest.mark.parametrize(("truncate", "most"), [(True, 1023), (False, 1021)])
def test_a_limit_beyond_the_context_is_told_the_most_that_it_can_be(agents, truncate, most):
    body = BABBLING | {"prompt": [5, 6, 7], "truncate": truncate, "logit_bias": {"5": 100}}
    with pytest.raises(Refused, match=f"`max_tokens` is 5000.*: it can be at most {most}$"):
        agents.generate(**body, max_tokens=5000)
    assert agents.generate(**body, max_tokens=most, stop_token_ids=[5])["token_ids"] == [5]
