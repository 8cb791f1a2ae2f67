"""What a pretrained model makes of pictures or texts, just before its own head."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.network import ClassifierNetwork
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.networks import PictureEncoder, kernels_for, text_network
from pipit_model.encoders.text_reader import ReadOptions, TextReader
from pipit_model.encoders.vit_checkpoint import VitCheckpoint
from pipit_model.inputs.pictures import ImageInput
from pipit_model.kernels.definitions import CPU
from pipit_model.kernels.selection import choose_kernels
from pipit_model.kernels.stages import finished
from pipit_model.training.image_data import read_file
from pipit_model.training.recipe import TrainingError

_PICTURES_AT_ONCE, _TEXTS_AT_ONCE = 4, 16
_STAGE_TOKENS = 1024


def picture_features(
    base: ClassifierCheckpoint, paths: Sequence[Path], threads: int, progress: bool
) -> Tensor:
    """[N, width]"""
    image = base.input
    assert isinstance(image, ImageInput)
    if isinstance(base, VitCheckpoint):
        kernels, head = kernels_for(base, CPU, "auto", threads), replace(base.head, steps=())
        run = PictureEncoder(base.body, head, kernels, _STAGE_TOKENS).run
    else:
        headless = replace(base, layers=base.layers[:-1])
        run = ClassifierNetwork(headless, choose_kernels(CPU, "float32", threads)).run
    features = [
        finished(run([read_file(path, image.decode)[None] for path in batch])).copy()
        for batch in _batches(paths, _PICTURES_AT_ONCE, "picture", progress)
    ]
    return torch.from_numpy(np.concatenate(features))


def text_features(
    base: EncoderCheckpoint, texts: Sequence[str], threads: int, progress: bool, notes: list[str]
) -> Tensor:
    """[N, width]"""
    reader = TextReader(base, base.chain.body_folder, None)
    how = ReadOptions(base.chain.default_prompt)
    kernels = kernels_for(base, CPU, "auto", threads)
    network = text_network(base.body, base.head, kernels, reader.limit, _STAGE_TOKENS)
    features, cut = [], 0
    for batch in _batches(texts, _TEXTS_AT_ONCE, "text", progress):
        tokens, were_cut, errors = reader.read(batch, how, {})
        for at, error in errors.items():
            raise TrainingError(f"{batch[at]!r:.60}: {error}")
        features.append(finished(network.run([tokens])).copy())
        cut += len(were_cut)
    if cut:
        notes.append(f"texts that were cut to the model's {reader.limit} tokens: {cut}")
    return torch.from_numpy(np.concatenate(features))


def _batches(items: Sequence[Any], size: int, unit: str, progress: bool) -> Iterator[Sequence[Any]]:
    with tqdm(desc="features", total=len(items), unit=unit, disable=not progress) as bar:
        for first in range(0, len(items), size):
            yield (batch := items[first : first + size])
            bar.update(len(batch))
