"""The C extension refuses what would take it out of bounds, and lets other threads run."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from pipit_model.kernels.cpu.backend import variants
from pipit_model.kernels.formats import FLOAT16
from pipit_model.kernels.interface import Norm, Rotary
from pipit_model.kernels.sampling import SamplingParams
from pipit_model.kernels.sampling_state import Draws, SamplingState
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.kernel_cases import ints, noise, poisoned_pages, ragged_batch

KERNELS = CpuOnTorch(FLOAT16, 2, variants()[0])
LAYER = KERNELS.pack(noise(5, 8), None)
BATCH, POOL = ragged_batch([(0, 3)])
PAGES = poisoned_pages(KERNELS, POOL, 2, 4)


def attend(width=8, **changes):
    return KERNELS.attention(noise(3, width), PAGES, replace(BATCH, **changes), 1)


def store(rotary=None, **changes):
    return KERNELS.rotate_and_store(noise(3, 24), PAGES, replace(BATCH, **changes), rotary)


def sample(row=0, position=1, history=(1,), vocab=9, masks=None, **params):
    state = SamplingState(1, 4, 9, KERNELS)
    state.assign(0, SamplingParams(**params), history, 1)
    return KERNELS.sample(noise(1, vocab), state, Draws(ints([row]), ints([position]), masks))


MISTAKES = {
    "x must have size 8 on axis 1, not 7": lambda: KERNELS.linear(noise(2, 7), LAYER),
    "x must be float32": lambda: KERNELS.linear(noise(2, 8).double(), LAYER),
    "x must be contiguous": lambda: KERNELS.linear(noise(8, 2).T, LAYER),
    "x must have 2 dimensions": lambda: KERNELS.linear(noise(8), LAYER),
    "residual must have size 2": lambda: KERNELS.linear(noise(2, 8), LAYER, residual=noise(1, 5)),
    "ids must be int32": lambda: KERNELS.embed(LAYER, torch.tensor([0])),
    "ids holds 5, outside 0 to 4": lambda: KERNELS.embed(LAYER, ints([5])),
    "ids holds -1": lambda: KERNELS.embed(LAYER, ints([-1])),
    "weight must have size 8": lambda: KERNELS.norm(noise(1, 8), Norm("rms", noise(7), None, 1)),
    "slots holds 48": lambda: store(slots=ints([0, 1, 48])),
    "head_dim must be positive": lambda: KERNELS.rotate_queries(
        noise(3, 8), 0, BATCH.positions, Rotary(noise(3, 2), noise(3, 2))
    ),
    "positions holds 2": lambda: store(Rotary(noise(2, 2), noise(2, 2))),
    "do not share the KV heads": lambda: attend(width=12),
    "block_table holds 3": lambda: attend(block_table=ints([[3]])),
    "kv_len holds 17": lambda: attend(kv_len=ints([17])),
    "kv_len holds 2": lambda: attend(kv_len=ints([2])),
    "query_start must run": lambda: attend(query_start=ints([0, 4])),
    "rows holds 1": lambda: sample(row=1),
    "positions holds 5": lambda: sample(position=5),
    "history holds 9": lambda: sample(history=[9]),
    "bias_ids holds 9": lambda: sample(logit_bias=((9, 1.0),)),
    "logprobs is out of range": lambda: sample(logprobs=21),
    "drawable must be": lambda: sample(vocab=8),
    "masks must have size 1": lambda: sample(masks=ints([[1, 1]])),
    "threads must be": lambda: CpuOnTorch(FLOAT16, 0, variants()[0]).embed(LAYER, ints([0])),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_argument_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_the_gil_is_released():
    """With no forced switches, the other thread can run only while the kernel does."""
    layer, x = KERNELS.pack(noise(512, 512), None), noise(512, 512)
    native, inside, seen = (
        sys.modules["pipit_model.kernels.cpu._native"].linear,
        [],
        threading.Event(),
    )

    def profile(frame, event, function):
        if function is native:
            inside[:] = [True] if event == "c_call" else []

    def watch():
        while not inside and not seen.wait(0.0005):
            pass
        seen.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    sys.setprofile(profile)
    try:
        threading.Thread(target=watch).start()
        assert any(KERNELS.linear(x, layer) is not None and seen.is_set() for _ in range(500))
    finally:
        sys.setprofile(None)
        sys.setswitchinterval(interval)
        seen.set()


def test_several_callers_at_once():
    layer, x = KERNELS.pack(noise(300, 64), None), noise(9, 64)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: KERNELS.linear(x, layer), range(400)))
    assert all(torch.equal(result, results[0]) for result in results)
