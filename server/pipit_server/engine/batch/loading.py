"""Builds the engine of a classifier or an encoder."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.network import ClassifierNetwork
from pipit_model.encoders.checkpoint import DecoderBody, EncoderCheckpoint
from pipit_model.encoders.layout import EncoderLayout
from pipit_model.encoders.networks import PictureEncoder, kernels_for, text_network
from pipit_model.encoders.vit_checkpoint import VitCheckpoint
from pipit_model.inputs.texts import Texts
from pipit_model.kernels.devices import choose_device
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.selection import choose_classifier_kernels
from pipit_model.kernels.self_check import Sizes
from pipit_model.kernels.stages import finished
from pipit_model.system import return_freed_memory
from pipit_model.weight_cache.matrices import cached_packing
from pipit_server.engine import host
from pipit_server.engine.batch.engine import BatchEngine, Network
from pipit_server.engine.batch.messages import BatchFacts, BatchRecipe, Items
from pipit_server.engine.fallback import build_or_fall_back, decoder_sizes
from pipit_server.engine.limits import DEFAULTS

# Input values in one batch: on the CPU, four pictures of 224 by 224.
_BATCH_VALUES = {"cpu": 4 * 3 * 224 * 224, "cuda": 64 * 3 * 224 * 224}
_MOST_ITEMS = 1024
_LONGEST_BLANK = 512
_TOKENS_PER_THREAD = 256
_GPU_TOKENS = 16384


def load_classifier_engine(
    recipe: BatchRecipe[ClassifierCheckpoint], wake: object = None
) -> tuple[BatchEngine, BatchFacts]:
    if recipe.dtype == "int4":
        raise CheckpointError("four bits would change a classifier's answers: use int8 or int16")
    device = choose_device(recipe.device)
    kernels = choose_classifier_kernels(device, recipe.dtype, recipe.threads)
    network, shape = ClassifierNetwork(recipe.checkpoint, kernels), recipe.checkpoint.input.shape
    room = min(max(_BATCH_VALUES[device.type] // math.prod(shape), 1), _MOST_ITEMS)
    samples = (np.zeros((count, *shape), np.float32) for count in (1, room))
    return _engine(network, kernels, recipe.max_running, room, samples)


def load_encoder_engine(
    recipe: BatchRecipe[EncoderCheckpoint | VitCheckpoint], wake: object = None
) -> tuple[BatchEngine, BatchFacts]:
    device, model = choose_device(recipe.device), recipe.checkpoint
    usual = _GPU_TOKENS if device.type == "cuda" else _TOKENS_PER_THREAD * recipe.threads
    room = recipe.step_tokens or usual
    context = recipe.context_length or model.body.context_length
    # Each size of batch may need another Triton kernel to be compiled.
    sizes = [min(1 << bits, room) for bits in range(room.bit_length() + 1)]

    def build(kernels: Kernels[Any]) -> tuple[BatchEngine, BatchFacts]:
        network: Network
        samples: Iterable[Items]
        with cached_packing(
            kernels, model.files, model.body, recipe.threads, is_on=not recipe.no_weight_cache
        ) as packing:
            if isinstance(model, VitCheckpoint):
                network = PictureEncoder(model.body, model.head, kernels, room, packing)
                counts = {max(tokens // context, 1) for tokens in sizes}
                samples = (np.zeros((count, *model.input.shape), np.float32) for count in counts)
            else:
                network = text_network(model.body, model.head, kernels, context, room, packing)
                longest = min(context, _LONGEST_BLANK)
                samples = (_blank_texts(tokens, longest) for tokens in set(sizes))
        count_rows = len if model.head.pooling else lambda texts: texts.tokens.shape[1]
        return _engine(network, kernels, recipe.max_running, room, samples, count_rows)

    kernels = kernels_for(model, device, recipe.dtype, recipe.threads)
    return build_or_fall_back(kernels, _sizes_of(model.body), build, recipe.deterministic)


def _sizes_of(body: EncoderLayout | DecoderBody) -> Sizes:
    if isinstance(body, DecoderBody):
        return decoder_sizes(body.spec, body.layout)
    ffn_width = body.blocks[0].ffn_up.shape[0]
    return Sizes(body.width, body.heads, body.heads, body.head_dim, ffn_width)


def _blank_texts(tokens: int, longest: int) -> Texts:
    lengths = np.full(max(tokens // longest, 1), min(tokens, longest), np.int32)
    return Texts(np.zeros((2, lengths.sum()), np.int32), lengths, np.zeros_like(lengths))


def _engine(
    network: Network,
    kernels: Kernels[Any],
    max_running: int | None,
    room: int,
    samples: Iterable[Items],
    count_rows: Callable[[Any], int] = len,
) -> tuple[BatchEngine, BatchFacts]:
    # On a GPU, an error that first showed under a request would take every model down with it.
    with kernels.computing():
        for items in samples if kernels.needs_warm_up else ():
            finished(network.run([items]))
    return_freed_memory()
    host.keep_freed_blocks()
    max_running = max_running or DEFAULTS[kernels.device.type].max_running
    facts = BatchFacts(
        device=kernels.device.type,
        dtype=kernels.weights.name,
        max_running=max_running,
        kernels=kernels.name,
        deterministic=kernels.deterministic,
        room=room,
    )
    return BatchEngine(network, max_running, room, count_rows, kernels.computing), facts
