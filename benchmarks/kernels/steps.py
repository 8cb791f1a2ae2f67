"""Real steps of a decoder or an encoder, which can be run again and again."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.inputs.texts import Texts
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.bench.workloads import SAMPLING
from pipit_server.engine.batch.loading import load_encoder_engine
from pipit_server.engine.batch.messages import BatchRecipe, BatchRequest
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.decoder.scheduler import MOST_GUESSING_TOKENS, Chunk, Plan
from pipit_server.engine.limits import EngineOptions
from pipit_server.engine.loading import load_engine

Step = Callable[[], object]
Shape = tuple[int, int]  # sequences, and the tokens that each feeds


def decoder_steps(
    folder: Path, dtype: str, threads: int, shapes: list[Shape], context: int
) -> list[Step]:
    """Every sequence has read `context` tokens of its own."""
    options = EngineOptions("cpu", dtype, threads, speculation=False)
    engine, _ = load_engine(DecoderCheckpoint.open(folder), options)
    if engine.limits.snapshots or engine.limits.window:
        raise SystemExit("a step cannot be repeated on recurrent layers or sliding windows")
    streams, longest = (max(sizes) for sizes in zip(*shapes, strict=True))
    rng = np.random.default_rng(0)
    for number in range(streams):
        prompt = rng.integers(300, 20_000, context).tolist()
        sampling = SamplingParams(seed=number, **SAMPLING)
        engine.add(Request(number, prompt, engine.limits.context_length - context, sampling))
    running = engine.scheduler.running
    while len(running) < streams or running[-1].uncomputed > 1:
        engine.step()
    for sequence in running:
        if not engine.scheduler.pool.grow(sequence, context + longest):
            raise SystemExit("the KV cache is too small for these steps")

    def step_of(count: int, tokens: int) -> Step:
        end = context + tokens
        draws = tokens if count * tokens <= MOST_GUESSING_TOKENS else 1  # guesses, or a prompt
        positions = range(end + 1 - draws, end + 1)
        chunks = [Chunk(sequence, context, end, positions, []) for sequence in running[:count]]
        return lambda: engine.runner.launch(Plan(chunks, unusual=chunks))()

    return [step_of(*shape) for shape in shapes]


def encoder_steps(folder: Path, dtype: str, threads: int, shapes: list[Shape]) -> list[Step]:
    recipe = BatchRecipe(EncoderCheckpoint.open(folder), "cpu", dtype, None, threads)
    engine, _ = load_encoder_engine(recipe)
    rng = np.random.default_rng(0)

    def step_of(count: int, tokens: int) -> Step:
        ids = np.zeros((2, count * tokens), np.int32)  # token ids, and their types
        ids[0] = rng.integers(300, 20_000, count * tokens)
        lengths = np.full(count, tokens, np.int32)

        def step() -> None:
            engine.add(BatchRequest(0, Texts(ids, lengths, np.zeros_like(lengths))))
            while engine.has_work:
                engine.step()

        return step

    return [step_of(*shape) for shape in shapes]
