"""Speculative decoding gives exactly the tokens of plain decoding, in fewer steps."""

import pytest
import tokenizers

from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.decoder.sequence import Sequence
from pipit_server.engine.decoder.speculation import LookupDrafter
from tests.support.engines import open_engine, run

LINE = "The pipit sings above the heather while the cuckoo waits on the old stone wall.\n"


@pytest.fixture(scope="module")
def engines(gpt2_folder):
    return [open_engine(gpt2_folder, speculation=on) for on in (False, True)]


@pytest.mark.parametrize("temperature", [0, 0.7, 1.0])
def test_the_same_bits_at_any_temperature(engines, gpt2_folder, temperature):
    ids = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json")).encode(LINE * 8).ids
    sampling = SamplingParams(seed=3, temperature=temperature, frequency_penalty=0.4, logprobs=2)
    requests = [
        Request(0, ids, 50, sampling),
        Request(1, ids[:-5], 40, sampling, frozenset({3355})),
    ]
    plain, guessing = (run(engine, *requests) for engine in engines)
    assert guessing == plain
    assert guessing.steps < plain.steps * 0.8


def test_a_full_batch_is_not_guessed_for(engines):
    requests = [Request(n, [n, 7, 8] * 9, 10, SamplingParams(temperature=0)) for n in range(5)]
    assert run(engines[1], *requests).steps == 10
    assert run(engines[1], requests[0]).steps < 5


def test_longer_matches_give_longer_guesses():
    passage = list(range(20))
    guesses = [
        LookupDrafter().guess(Sequence(Request(0, [*passage, 99, *passage[:length]], 9)), 7)
        for length in (2, 3, 4, 10)
    ]
    assert guesses == [[], [3], [4, 5, 6], [10, 11, 12, 13, 14, 15, 16]]


def test_it_backs_off_while_guesses_miss():
    drafter, sequence, guessed = LookupDrafter(), Sequence(Request(0, [1, 2, 3, 100], 999)), []
    for surprise in range(101, 120):
        sequence.tokens += [1, 2, 3]
        guessed.append(bool(drafter.guess(sequence, 7)))
        sequence.tokens.append(surprise)
    assert guessed == [True] + [False] * 18
