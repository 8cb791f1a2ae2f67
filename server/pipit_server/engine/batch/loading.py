"""Builds the engine of a classifier or an encoder."""

import math
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import torch

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.classifiers.network import Classifier, load_classifier
from pipit_model.encoders.checkpoint import DecoderBody
from pipit_model.encoders.layout import EncoderLayout
from pipit_model.encoders.networks import PictureEncoder, text_network
from pipit_model.encoders.vit_checkpoint import VitCheckpoint
from pipit_model.kernels.selection import DTYPES, choose_device, choose_kernels
from pipit_server.engine import host
from pipit_server.engine.batch.engine import BatchEngine, Network
from pipit_server.engine.batch.messages import ClassifierRecipe, EncoderFacts, EncoderRecipe, Floats
from pipit_server.engine.facts import Facts

# Input values in one batch: on the CPU, four pictures of 224 by 224.
_BATCH_VALUES = {"cpu": 4 * 3 * 224 * 224, "cuda": 64 * 3 * 224 * 224}
_MOST_ITEMS = 1024
_TOKENS_PER_THREAD = 256
_GPU_TOKENS = 16384
_MAX_RUNNING = {"cpu": 64, "cuda": 256}


@dataclass(frozen=True)
class _InStages:
    classifier: Classifier

    def weigh(self, items: Floats) -> range:
        return range(len(items) + 1)

    def run(self, parts: list[Floats]) -> Generator[None, None, torch.Tensor]:
        first, *others = self.classifier.stages
        x = first(torch.from_numpy(np.concatenate(parts)))
        for stage in others:
            yield
            x = stage(x)
        return x


def load_classifier_engine(
    recipe: ClassifierRecipe, wake: object = None
) -> tuple[BatchEngine, Facts]:
    if recipe.dtype not in DTYPES:
        raise CheckpointError(f"a classifier runs in {', '.join(DTYPES)}, not in {recipe.dtype}")
    device = choose_device(recipe.device)
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # float32 is to mean float32
    classifier = load_classifier(recipe.checkpoint, device, DTYPES[recipe.dtype])
    items = _BATCH_VALUES[device.type] // math.prod(recipe.checkpoint.input.shape)
    engine = BatchEngine(_InStages(classifier), recipe.max_running, min(max(items, 1), _MOST_ITEMS))
    return engine, Facts(device.type, recipe.dtype, recipe.max_running)


def load_encoder_engine(
    recipe: EncoderRecipe, wake: object = None
) -> tuple[BatchEngine, EncoderFacts]:
    device, own = choose_device(recipe.device), recipe.checkpoint
    half_dtype = "float16" if isinstance(own, VitCheckpoint) else own.half_dtype
    needs_floats = isinstance(own.body, EncoderLayout) and own.body.has_outliers
    dtype = half_dtype if recipe.dtype == "auto" and needs_floats else recipe.dtype
    dtype = "int8" if dtype == "int4" else dtype  # four bits would change its answers
    overflows = isinstance(own.body, DecoderBody) and own.body.spec.overflows_float16
    kernels = choose_kernels(
        device, dtype, recipe.threads, recipe.deterministic, half_dtype, overflows
    )
    usual = _GPU_TOKENS if device.type == "cuda" else _TOKENS_PER_THREAD * recipe.threads
    room = recipe.step_tokens or usual
    network: Network
    if isinstance(own, VitCheckpoint):
        network = PictureEncoder(own.body, own.head, kernels, room)
    else:
        network = text_network(own.body, own.head, kernels, recipe.context_length, room)
    host.return_freed_memory()
    host.keep_freed_blocks()
    max_running = recipe.max_running or _MAX_RUNNING[device.type]
    facts = device.type, kernels.weights.name, max_running
    engine = BatchEngine(network, max_running, room)
    return engine, EncoderFacts(*facts, kernels.name, kernels.deterministic, room)
