"""What runs in the processes that compile for a GPU."""

import os
import random

import torch

from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.batch import Sequences
from pipit_model.kernels.formats import FLOAT16
from pipit_model.kernels.interface import Norm, Rotary, SelfAttention
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.limits import EngineLimits
from tests.cuda.interpreter import backend
from tests.cuda.offline_triton import build, record_launches
from tests.cuda.simulated_queue import SimulatedQueue, SimulatedRunner, watched_decoder
from tests.support import kernel_cases as cases
from tests.support.engines import run
from tests.support.sampling_cases import random_params, sample_rows


def switch_on():
    os.environ.pop("TRITON_INTERPRET", None)
    torch.set_num_threads(1)


def build_every_kernel(capability, dtype):
    """Each tile of each kernel, with the options and the head size that need the most room."""
    variants, kernels = record_launches(capability), backend(dtype)
    scale, matrix = torch.empty(2048), kernels.pack(torch.empty(4096, 64), torch.empty(4096))
    kernels.embed(matrix, cases.ints([0]), residual=torch.empty(1, 64))
    kernels.norm(torch.empty(1, 2048), Norm("layer", scale, scale, 1e-5))
    for rows, activation in [(1, "gelu"), (32, "gelu_tanh"), (512, "silu")]:
        kernels.linear(torch.empty(rows, 64), matrix, activation=activation, gate=matrix)
    kernels.linear(torch.empty(512, 64), matrix, residual=torch.empty(512, 4096))
    head_norm = Norm("rms", scale, None, 1e-6)
    for spans in ([(0, 40)], [(1100, 1101)]):
        batch, pool = cases.ragged_batch(spans)
        [pages], qkv = kernels.new_cache(1, pool, 8, 128), torch.empty(len(batch.slots), 48 * 128)
        rotary = Rotary(*torch.empty(2, 1, 48), head_norm, head_norm)
        queries = kernels.rotate_and_store(qkv, pages, batch, rotary)
        for window in (None, 512):
            kernels.attention(queries, pages, batch, 0.1, window)
    how = SelfAttention(2, 0.1, 64, bias=torch.empty(2, 127))
    kernels.self_attention(torch.empty(5, 6 * 128), Sequences(cases.ints([0, 5])), range(5), how)
    sample_rows(kernels, torch.empty(1, 50257), [SamplingParams()])
    return [build(*variant) for variant in variants.values()]


class _AnyToken:
    is_ready, forced = True, ()

    def fill_masks(self, masks):
        masks[:] = 1

    def advance(self, token):
        pass


def count_compilations(folder):
    """How many kernels loading compiles, and the names of those compiled in captures or later."""
    variants, late = record_launches(90), []
    capture = SimulatedQueue.capture

    def watched_capture(queue, work):
        before = len(variants)
        replay = capture(queue, work)
        late.extend(name for name, _ in list(variants)[before:])
        return replay

    SimulatedQueue.capture = watched_capture
    checkpoint = DecoderCheckpoint.open(folder)
    decoder = watched_decoder(checkpoint, backend(FLOAT16))
    limits = EngineLimits(max_running=35, step_tokens=150, pages=400, context_length=1200)
    engine = Engine(SimulatedRunner(decoder, limits), limits, overlap=True)
    at_load, rng = len(variants), random.Random(0)

    # No kernel runs, so the tokens are garbage. Only the shapes of the steps matter.
    for number, length in enumerate([1, 16, 17, 1100]):
        run(engine, Request(number, [number] * length, 2, score_prompt=True))
    engine.add(Request(99, [1, 2, 3], 3), _AnyToken())
    crowd = [Request(n, [n] * (n % 9 + 1), n + 1, random_params(rng, 300)) for n in range(40)]
    run(engine, *crowd)
    return at_load, late + [name for name, _ in list(variants)[at_load:]]
