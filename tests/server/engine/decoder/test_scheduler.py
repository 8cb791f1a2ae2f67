"""The scheduler and the page pool under random traffic, with a model made of arithmetic."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pipit_model.kernels.definitions import PAGE_TOKENS
from pipit_server.engine.decoder.engine import Drawn, Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.flat_step import flatten
from tests.support.audits import audit
from tests.support.engines import Outputs, drafter_of, run

VOCAB = 5


def next_token(tokens):
    """Depends on every token, so that one wrong page shows."""
    return hash(tuple(tokens)) % VOCAB


class ArithmeticRunner:
    """Its cache holds each token's whole prefix, and it reads them as attention would."""

    drawable = VOCAB

    def __init__(self, limits):
        self.limits, self.slots, self.rows, self.fed = limits, {}, {}, 0

    def launch(self, plan):
        for sequence, *_ in plan.admitted:
            self.rows[sequence.row] = dict(enumerate(sequence.tokens))
        for sequence, _, end, _, guesses in plan.chunks:
            self.rows[sequence.row].update(enumerate(guesses, end - len(guesses)))
        step = flatten(plan.chunks)
        assert len(set(step.slots)) == len(step.slots) <= self.limits.step_tokens
        self.fed += len(step.slots)
        for row, position, slot in zip(step.token_rows, step.positions, step.slots, strict=True):
            self.slots[slot] = [self.rows[row][p] for p in range(position + 1)]
        tokens = []
        for at, position in zip(step.sample_at, step.draw_positions, strict=True):
            table = step.block_table[np.searchsorted(step.query_start, at, "right") - 1]
            seen = [
                self.slots[table[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS]
                for p in range(position)
            ]
            assert all(prefix == seen[-1][: p + 1] for p, prefix in enumerate(seen))
            tokens.append(next_token(seen[-1]))
        for row, position, token in zip(step.draw_rows, step.draw_positions, tokens, strict=True):
            self.rows[row][position] = token
        return lambda: Drawn(np.array(tokens, np.int32), None, None, None)


def expected_output(request):
    tokens = list(request.prompt_ids)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt_ids) :]


@drafter_of
def half_right_drafter(sequence, room):
    tokens = list(sequence.tokens)
    for _ in range(min(room, 4)):
        tokens.append(next_token(tokens) if len(tokens) % 3 else 0)
    return tokens[len(sequence.tokens) :]


def new_engine(pages=64, max_running=8, step_tokens=256, **options):
    limits = EngineLimits(max_running, step_tokens, pages, pages * PAGE_TOKENS)
    return Engine(ArithmeticRunner(limits), limits, **options)


arrivals = st.tuples(
    st.lists(st.integers(0, 1), max_size=2),  # pages of a shared prefix
    st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=12),
    st.integers(1, 36),
    st.sampled_from([frozenset(), frozenset(), frozenset({3})]),
)


@settings(max_examples=150)
@given(
    events=st.lists(st.tuples(arrivals, st.integers(0, 6), st.integers(0, 40)), max_size=14),
    pages=st.integers(5, 9),
    max_running=st.integers(1, 6),
    step_tokens=st.sampled_from([1, 3, 16, 17, 100]),
    options=st.sampled_from([{}, {"overlap": True}, {"drafter": half_right_drafter}]),
)
def test_pages_add_up_and_every_request_ends(events, pages, max_running, step_tokens, options):
    engine = new_engine(pages, max_running, step_tokens, **options)
    outputs, requests, aborted = Outputs(), [], set()

    def step():
        outputs.record(engine.step())
        audit(engine.scheduler.pool, engine.scheduler.running)
        assert outputs.steps < 5000

    for (prefix, tail, max_tokens, stops), pause, victim in events:
        prompt = [token for token in prefix for _ in range(PAGE_TOKENS)] + tail
        requests.append(Request(len(requests), prompt, max_tokens, stop_token_ids=stops))
        engine.add(requests[-1])
        for _ in range(pause):
            step()
        if victim < len(requests) and not outputs[victim].finish:
            engine.abort(victim)
            aborted.add(victim)
    while engine.has_work:
        step()

    assert engine.scheduler.pool.pages.available == pages
    for request in requests:
        output, expected = outputs[request.id], expected_output(request)
        assert (output.finish is None) == (request.id in aborted)
        assert output.token_ids == (
            expected if output.finish else expected[: len(output.token_ids)]
        )


def test_requests_that_cannot_fit_together_all_finish():
    requests = [Request(n, [n] * 10, 50) for n in range(4)]
    outputs = run(new_engine(pages=6), *requests)
    assert outputs.preemptions > 0
    assert [outputs[n].token_ids for n in range(4)] == list(map(expected_output, requests))


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine = new_engine(step_tokens=50)
    outputs = run(engine, *(Request(n, [1] * 80 + [n], 1) for n in range(5)))
    assert engine.runner.fed == 80 + 5
    assert [outputs[n].cached_tokens for n in range(5)] == [0, 80, 80, 80, 80]


def test_callers_keep_their_caches_apart():
    engine = new_engine()
    callers = "aba"
    outputs = run(engine, *(Request(n, [1] * 20, 1, caller=c) for n, c in enumerate(callers)))
    assert [outputs[n].cached_tokens for n in range(3)] == [0, 0, 16]


def test_the_least_recently_used_prefix_goes_first():
    engine = new_engine(pages=3)
    cached = [run(engine, Request(0, [t] * 17, 1))[0].cached_tokens for t in (1, 2, 1, 3, 1, 2)]
    assert cached == [0, 0, 16, 0, 16, 0]


def test_a_long_prompt_does_not_hold_up_a_running_stream():
    engine = new_engine(step_tokens=16)
    engine.add(Request(0, [1], 50))
    engine.step()
    engine.add(Request(1, [2] * 300, 1))
    assert all([u.request_id for u in engine.step().updates] == [0] for _ in range(19))


def test_idle_prefixes_do_not_spread_over_the_whole_pool():
    limits = EngineLimits(4, 256, pages=64, context_length=64, idle_pages=4)
    engine = Engine(ArithmeticRunner(limits), limits)
    for token in range(20):
        run(engine, Request(0, [token] * 33, 1))
    assert max(engine.runner.slots) < (4 + 3) * PAGE_TOKENS
    assert run(engine, Request(0, [19] * 33, 1))[0].cached_tokens == 32
