"""Holds a model, as Pipit runs it, against transformers."""

import torch

from pipit_model.kernels.sampling import SamplingParams
from pipit_model.text.tools.prompt import ChatPrompter
from pipit_model.text.tools.turns import Chat, Turn
from pipit_server.engine.decoder.messages import Request
from tests.support.engines import open_engine, run
from tests.support.tiny_models import reference_logprobs


def assert_matches_transformers(folder, model, prompt=None, new_tokens=28, tolerance=1e-4):
    """Greedy tokens, and the logprobs at every position. The default fills a tiny context."""
    prompt = prompt or [(7 * n) % 300 for n in range(100)]
    sampling = SamplingParams(temperature=0, logprobs=5)
    request = Request(0, prompt, new_tokens, sampling, score_prompt=True)
    output = run(open_engine(folder, dtype="float32"), request)[0]
    tokens, entries = prompt + output.token_ids, output.prompt_logprobs + output.logprobs
    expected = reference_logprobs(model, tokens[:-1])

    assert len(output.token_ids) == new_tokens
    assert output.token_ids == expected[len(prompt) - 1 :].argmax(1).tolist()
    ids = [[token, *dict(e.top)] for token, e in zip(tokens[1:], entries, strict=True)]
    logprobs = torch.tensor([[e.chosen, *dict(e.top).values()] for e in entries])
    torch.testing.assert_close(
        logprobs, expected.gather(1, torch.tensor(ids)), rtol=0, atol=tolerance
    )
    return output


def encode_chat(template, messages, switches=None):
    chat = Chat([Turn(**message) for message in messages], (), switches or {})
    return [token for part in ChatPrompter(template).encode_in_parts(chat) for token in part]


def spans(tokenizer, text):
    return [token[1:] for part in tokenizer.locate_in_parts(text, True, True) for token in part]
