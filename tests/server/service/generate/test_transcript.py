"""Tokens that wait to be read together give what they give one by one."""

import random

import prometheus_client
import pytest
import tokenizers

from pipit_model.text.tokenizer import Tokenizer
from pipit_model.text.tools.reader import Rules
from pipit_server.engine.decoder.messages import Logprobs, Request
from pipit_server.metrics import Metrics
from pipit_server.service.generate.token_metrics import TokenMetrics
from pipit_server.service.generate.transcript import Transcript

EOS = 50256


@pytest.mark.parametrize("stops", [[], ["never said"]])
def test_any_steps_and_readings_give_the_librarys_text(gpt2_folder, stops):
    reference = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    tokenizer, rng = Tokenizer.shared(gpt2_folder), random.Random(0)
    words = [*reference.encode("Grüße, 世界 🐦 привет").ids, EOS]  # some hold part of a character
    for _ in range(100):
        ids = rng.choices(words, k=rng.randint(1, 120))
        transcript = Transcript(Request(0, [0], len(ids)), tokenizer, stops, Rules())
        taken, done, eagerness = [], 0, rng.choice([0, 0.1, 1])
        while done < len(ids):
            step = ids[done : done + rng.randint(1, 4)]
            logprobs = [Logprobs(-done - at, []) for at in range(len(step))]
            done += len(step)
            transcript.extend(step, logprobs, is_last=done == len(ids))
            assert transcript.settled == done
            assert done - len(transcript.tokens) < 32  # so that no reading takes long
            if done == len(ids) or rng.random() < eagerness:
                taken.append(transcript.take())
        tokens = [token for *_, some in taken for token in some]
        assert [(-x.logprobs.chosen, x.id) for x in tokens] == list(enumerate(ids))
        text = "".join(answer for _, answer, _, _ in taken)
        assert text == "".join(token.text for token in tokens) == reference.decode(ids)


def test_a_steps_gaps_are_counted_as_the_library_counts_them():
    metrics, gaps = Metrics(), [0.0, 0.25, 0.25, 0.5, 0.5, 0.5, 0.25, 1024.0]
    series, histogram = TokenMetrics(metrics, "ours"), metrics.inter_token
    series.gaps += gaps
    series.count_gaps()
    series.count_gaps()
    for gap in gaps:
        prometheus_client.Histogram.observe(histogram.labels("theirs"), gap)
    [family] = histogram.collect()
    ours, theirs = (
        [x.value for x in family.samples if x.labels["model"] == model and "created" not in x.name]
        for model in ("ours", "theirs")
    )
    assert ours == theirs
    counted = metrics.registry.get_sample_value("pipit_generated_tokens_total", {"model": "ours"})
    assert counted == len(gaps)
