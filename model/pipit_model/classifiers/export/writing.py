"""Writes a torch module as a classifier's folder."""

import copy
import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import CONFIG_FILE
from pipit_model.checkpoint.tensors import WEIGHTS_FILE
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.errors import ExportError
from pipit_model.classifiers.export.destination import staged_folder
from pipit_model.classifiers.export.tracing import Traced, trace
from pipit_model.classifiers.folders import folder_format
from pipit_model.classifiers.network import ClassifierNetwork
from pipit_model.classifiers.table_input import TableInput
from pipit_model.classifiers.tables import Column, NumberColumn
from pipit_model.inputs.pictures import ImageInput
from pipit_model.kernels.definitions import CPU
from pipit_model.kernels.selection import choose_kernels

Ending = Callable[[Tensor], Tensor]

_TRACED_ITEMS = 3  # not 1, so that the batch's axis cannot be mistaken for another
_CHECKED_ITEMS = 8
_TOLERANCE = 1e-3  # as a share of the largest output


def export_classifier(
    module: nn.Module,
    folder: str | os.PathLike[str],
    *,
    labels: Sequence[object],
    columns: Sequence[str | Column] | None = None,
    image_shape: tuple[int, int, int] | None = None,
    mean: ArrayLike = 0.0,
    std: ArrayLike = 1.0,
    resize: int | None = None,
    filter: str = "bilinear",
    threshold: float | None = None,
    overwrite: bool = False,
) -> Path:
    """Write `module`, made of the layers that docs/classifiers.md lists, to `folder`.

    It takes rows with these `columns` (x1, x2 and so on if left out), or pictures of
    `image_shape` (channels, height, width) with pixels from 0 to 1. Either is scaled as
    (x - mean) / std, by one number or by one for each column or channel. A picture is stretched
    to its shape, unless `resize` gives its short side before a crop of the centre.

    There is a label for each output. A single output has two, and the second wins where its
    sigmoid is above `threshold` (0.5). A final softmax or sigmoid may be present or left out.
    """
    source: TableInput | ImageInput
    if image_shape is None:
        source = _table(module, columns, mean, std)
    elif columns is not None or len(image_shape) != 3:
        raise ExportError("give either `columns`, or `image_shape` as (channels, height, width)")
    else:
        channels, height, width = map(int, image_shape)
        means, stds = _spread("mean", mean, channels), _spread("std", std, channels)
        size = (height, width) if resize is None else resize
        source = ImageInput((channels, height, width), size, filter, means, stds, "even")
    names = [str(label) for label in labels]
    write_classifier(module, Path(folder), source, names, threshold, overwrite=overwrite)
    return Path(folder)


def write_classifier(
    module: nn.Module,
    folder: Path,
    source: TableInput | ImageInput,
    labels: list[str],
    threshold: float | None = None,
    *,
    metadata: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """The folder appears only after it has been opened and has given the module's outputs."""
    if isinstance(module, torch.jit.ScriptModule) or not isinstance(module, nn.Module):
        raise ExportError(f"expected an eager nn.Module, not {type(module).__name__}")
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(_CHECKED_ITEMS, *source.shape, generator=generator, dtype=torch.float32)
    chain = trace(module, probe[:_TRACED_ITEMS])
    with torch.no_grad():
        expected = module(probe.clone()).float().reshape(len(probe), -1)  # [N, outputs]
    if expected.shape[1] == 1:
        threshold = 0.5 if threshold is None else float(threshold)
    elif threshold is not None:
        raise ExportError(f"`threshold` is for one output, and the module has {expected.shape[1]}")
    finish = _drop_output_function(chain, single=threshold is not None)
    layers = [step.entry for step in chain]
    config = folder_format.compose(source, layers, labels, threshold, metadata or {})
    tensors = {
        f"layers.{number}.{name}": tensor.detach().clone(memory_format=torch.contiguous_format)
        for number, step in enumerate(chain)
        for name, tensor in step.tensors.items()
    }
    with staged_folder(folder, overwrite) as staged:
        text = json.dumps(config, indent=2, default=_plain) + "\n"
        (staged / CONFIG_FILE).write_text(text, encoding="ascii")
        (staged / WEIGHTS_FILE).write_bytes(safetensors.torch.save(tensors))
        kernels = choose_kernels(CPU, "float32", torch.get_num_threads())
        try:
            network = ClassifierNetwork(ClassifierCheckpoint.open(staged), kernels)
        except CheckpointError as error:
            cause = str(error).replace(f"{staged}{os.sep}", "")
            raise ExportError(f"the result would not be a valid classifier: {cause}") from None
        _compare(finish(torch.from_numpy(network(probe.numpy()))), expected)


def _plain(value: object) -> object:
    """A column's statistics and categories are often numpy's or torch's."""
    if not isinstance(value, np.generic | np.ndarray | Tensor):
        raise ExportError(f"expected a number, a string or a list of them, not {value!r:.60}")
    return value.tolist()


def _drop_output_function(chain: list[Traced], single: bool) -> Ending:
    """The format ends in logits. Returns what the module does to them after that."""
    endings: dict[str, Ending] = {
        "softmax": partial(torch.softmax, dim=1),
        "log_softmax": partial(torch.log_softmax, dim=1),
    }
    finish: Ending = torch.clone
    if chain and single and chain[-1].entry.get("function") == "sigmoid":
        chain.pop()
        finish = torch.sigmoid
    elif chain and not single and chain[-1].entry["type"] in endings:
        finish = endings[chain.pop().entry["type"]]
    for step in chain:
        if step.entry["type"] in endings:
            raise ExportError(
                f"cannot export {step.place}: a softmax must come last, over two or more outputs"
            )
    return finish


def _compare(actual: Tensor, expected: Tensor) -> None:
    if not expected.isfinite().all():
        raise ExportError("the module gives NaN or infinity for ordinary inputs")
    gap = float((actual - expected).abs().max()) if actual.shape == expected.shape else np.inf
    if not gap <= _TOLERANCE * float(expected.abs().max()) + 1e-6:
        raise ExportError(
            f"the traced layers and the module disagree by {gap:.3g}: its forward pass does "
            "something that tracing cannot see, or changes from call to call"
        )


def _table(
    module: nn.Module, columns: Sequence[str | Column] | None, mean: ArrayLike, std: ArrayLike
) -> TableInput:
    if columns is None:
        first = next((m for m in module.modules() if isinstance(m, nn.Linear | nn.Conv2d)), None)
        if not isinstance(first, nn.Linear):
            raise ExportError("say what the module takes, with `columns` or `image_shape`")
        columns = [f"x{number + 1}" for number in range(first.in_features)]
    scaling = _spread("mean", mean, len(columns)), _spread("std", std, len(columns))
    return TableInput(
        tuple(
            column if isinstance(column, Column) else NumberColumn(str(column), centre, spread)
            for column, centre, spread in zip(columns, *scaling, strict=True)
        )
    )


def _spread(name: str, values: ArrayLike, count: int) -> tuple[float, ...]:
    numbers = np.asarray(values, np.float64).reshape(-1)
    if len(numbers) not in (1, count):
        raise ExportError(f"`{name}` has {len(numbers)} values; expected 1 or {count}")
    return tuple(np.broadcast_to(numbers, count).tolist())
