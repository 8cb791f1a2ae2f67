"""Guesses by look-up give exactly the tokens of plain decoding, in fewer steps."""

import random
import tracemalloc
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count, islice

import pytest
import tokenizers

from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.decoder.sequence import Sequence
from pipit_server.engine.drafting import drafter as policy
from pipit_server.engine.drafting.drafter import MeasuredDrafter
from pipit_server.engine.drafting.earlier_replies import MOST_TABLES, TABLE_BYTES, EarlierReplies
from pipit_server.engine.drafting.estimates import Acceptance, StepCost
from pipit_server.engine.drafting.lookup import Lookup
from tests.support.engines import fix_cost, open_engine, run

LINE = "The pipit sings above the heather while the cuckoo waits on the old stone wall.\n"
FRESH = Request(0, [464, 2679, 2540], 40, SamplingParams(seed=5, frequency_penalty=2, logprobs=2))


@pytest.fixture(scope="module")
def plain(gpt2_folder):
    engine = open_engine(gpt2_folder, speculation=False, threads=1)
    fix_cost(engine.runner, 50, 2)
    return engine


@pytest.fixture
def guessing(plain):
    """It remembers nothing yet."""
    engine = Engine(plain.runner, plain.limits, drafter=MeasuredDrafter(plain.runner.cost))
    yield engine
    plain._start_afresh()  # the two have written to the same pages


def drafter_with(cost_of):
    cost = StepCost()
    cost.of = cost_of
    return MeasuredDrafter(cost)


def replied(prompt, reply, **fields):
    sequence = Sequence(Request(0, list(prompt), 10_000, **fields))
    sequence.tokens += reply
    return sequence


def guesses_for(drafter, sequence, reply):
    """All that it offers while `reply` comes, a token at a time."""
    offered = []
    for token in reply:
        offered.append(drafter.guess({sequence: 15}).get(sequence, []))
        sequence.tokens.append(token)
    drafter.remember(sequence)
    return offered


@pytest.mark.parametrize("temperature", [0, 0.7, 1.0])
def test_the_same_bits_at_any_temperature(plain, guessing, gpt2_folder, temperature):
    ids = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json")).encode(LINE * 8).ids
    sampling = SamplingParams(seed=3, temperature=temperature, frequency_penalty=0.4, logprobs=2)
    requests = [
        Request(0, ids, 50, sampling),
        Request(1, ids[:-5], 40, sampling, frozenset({3355})),
    ]
    expected, outputs = run(plain, *requests), run(guessing, *requests)
    assert outputs == expected
    assert outputs.steps < expected.steps * 0.8


def test_a_full_batch_is_not_guessed_for_but_is_learnt_from(guessing):
    requests = [replace(FRESH, id=n, prompt_ids=[n], max_tokens=20) for n in range(9)]
    assert run(guessing, *requests).steps == 20
    assert run(guessing, requests[0]).steps < 12


@pytest.mark.slow
def test_an_earlier_reply_saves_steps_for_its_own_key_and_model_alone(plain, guessing):
    expected = run(plain, FRESH)
    first, second = run(guessing, FRESH), run(guessing, FRESH)
    assert first == second == expected
    assert second.steps < first.steps / 2
    for stranger in (replace(FRESH, caller="another"), replace(FRESH, model=1)):
        outputs = run(guessing, stranger)
        assert (outputs.steps, outputs.guessed) == (first.steps, first.guessed)
    guessing.drafter.forget(FRESH.model)
    assert run(guessing, FRESH).steps == first.steps


def test_one_keys_traffic_changes_none_of_anothers_guesses():
    rng = random.Random(0)
    ours, theirs = ([rng.choices(range(6), k=60) for _ in range(8)] for _ in range(2))

    def offered_to_us(other_caller):
        drafter, offered = drafter_with(lambda tokens: 50 + tokens), []
        for our_reply, their_reply in zip(ours, theirs, strict=True):
            if other_caller:
                guesses_for(drafter, replied([9], [], caller=other_caller), their_reply)
            offered += guesses_for(drafter, replied([9], [], caller="key-1"), our_reply)
        return offered

    assert offered_to_us("key-2") == offered_to_us(None) != offered_to_us("key-1")


def test_what_is_remembered_is_bounded():
    drafter, rng = drafter_with(lambda tokens: 1), random.Random(0)
    tracemalloc.start()
    try:
        for number in range(3 * MOST_TABLES):
            reply = rng.choices(range(50_000), k=2000)
            drafter.remember(replied([1], reply, caller=f"key-{number % 2 * number}"))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert MOST_TABLES * TABLE_BYTES < held < (MOST_TABLES * 2 + 1) << 20


def test_the_table_names_the_majority_that_plain_counting_finds():
    rng, table, counts = random.Random(1), EarlierReplies(), defaultdict(Counter)
    for _ in range(300):
        reply = [rng.randrange(40), rng.randrange(40, 42), rng.choice([50, 50, 50, 51, 52])]
        table.add([99, *reply], 1)
        counts[reply[0], reply[1]][reply[2]] += 1
    with_majority = 0
    for ngram, followers in counts.items():
        token, votes = followers.most_common(1)[0]
        [found] = [each for each in table.followers([98, *ngram]) if each.length == 2]
        assert found.token in followers
        if followers.total() < 2 * votes and followers.total() <= 7:
            assert (found.token, found.seen) == (token, followers.total())
            with_majority += 1
    assert with_majority > 40
    assert table.followers([97, 98]) == []


def test_the_latest_of_the_longest_matches_is_followed_and_a_loop_goes_round():
    def guessed(tokens):
        lookup = Lookup(Acceptance(), EarlierReplies())
        return [guess.token for guess in islice(lookup.guesses(tokens, []), 5)]

    assert guessed([1, 2, 3, 4]) == []
    assert guessed([1, 2, 3, 10, 1, 2, 3, 11, 12, 3, 13, 1, 2, 3])[:3] == [11, 12, 3]
    assert guessed([5, 6, 5, 6]) == [5, 6, 5, 6, 5]


@pytest.mark.parametrize(
    ("cost_of", "expected"),
    [
        (lambda tokens: 50 + tokens / 100, 15),
        (lambda tokens: 50 if tokens <= 6 else 500, 5),  # a second tile is dear
        (lambda tokens: 50 if tokens == 1 else 150, 15),  # only a long chain pays for the second
        (lambda tokens: 50 * tokens, 0),
    ],
)
def test_it_goes_by_the_steps_costs(cost_of, expected):
    sequence = replied(range(100), list(range(50)))
    guesses = drafter_with(cost_of).guess({sequence: 15}).get(sequence, [])
    assert guesses == list(range(50, 50 + expected))


def test_it_backs_off_while_guesses_miss():
    reply = [token for surprise in range(100, 300) for token in (1, 2, 3, surprise)]
    offered = guesses_for(drafter_with(lambda tokens: 50 + 15 * tokens), replied([0], []), reply)
    surprises = offered[3::4]
    assert any(surprises[:5])
    assert not any(surprises[-50:])
    assert offered[-3] == [2, 3]


def test_looking_up_takes_only_a_share_of_steps_that_it_does_not_help(monkeypatch):
    clock = count(step=0.001)  # so a look-up takes as long as a step
    monkeypatch.setattr(policy.time, "thread_time", clock.__next__)
    guesses_for(drafter_with(lambda tokens: 0.001), replied([0], []), range(1, 1001))
    seconds_looking_up = next(clock) / 2
    assert 0 < seconds_looking_up < 0.015
