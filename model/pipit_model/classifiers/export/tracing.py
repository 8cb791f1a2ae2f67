"""Finds the chain of layers in a module by watching the torch calls of one forward pass.

So it does not matter whether a layer is written as a module, a function or a method.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipit_model.classifiers.errors import ExportError
from pipit_model.classifiers.export.torch_calls import (
    OPTIONAL_TENSORS,
    READERS,
    Found,
    UnsupportedError,
)

_RESHAPES = ("flatten", "view", "reshape", "squeeze", "unsqueeze")
_COPIES = ("contiguous", "clone", "detach", "float", "to", "type", "type_as")
_READS_VALUES = ("__bool__", "__int__", "__float__", "item", "tolist", "numpy", "__array__")


@dataclass
class Traced:
    """An entry of config.json's `layers`, with its tensors."""

    place: str
    entry: dict[str, Any]
    tensors: dict[str, Tensor] = field(default_factory=dict)


def trace(module: nn.Module, example: Tensor) -> list[Traced]:
    """Besides the format's layers, the chain may hold `softmax` and `log_softmax`."""
    x = example.clone()
    tracer = _Tracer(x)
    hooks = []
    for name, part in module.named_modules():
        hooks.append(part.register_forward_pre_hook(partial(tracer.enter, name)))
        hooks.append(part.register_forward_hook(tracer.leave))
    try:
        with torch.no_grad(), tracer:
            result = module(x)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise ExportError(
            f"the module fails on an input of shape {list(example.shape)}: {error}"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    if result is not tracer.latest:
        raise ExportError(
            f"the module must return its last layer's tensor, not another {type(result).__name__}"
        )
    return tracer.chain


class _Tracer(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.chain: list[Traced] = []
        self.latest = x
        self._seen = {id(x): x}  # held, so that no id is used twice
        self._places = ["the module"]

    def enter(self, name: str, module: nn.Module, _: object) -> None:
        kind = type(module).__name__
        self._places.append(f"layer `{name}` ({kind})" if name else f"{kind}.forward")

    def leave(self, *_: object) -> None:
        self._places.pop()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", str(func))
        inputs = [t for t in _tensors([*args, *kwargs.values()]) if id(t) in self._seen]
        changes_input = name == "__setitem__" or name in _READS_VALUES
        if not inputs or not (changes_input or any(True for _ in _tensors([result]))):
            return result  # work on the weights, or a question about a shape
        try:
            if len(inputs) > 1 or inputs[0] is not self.latest:
                raise UnsupportedError("it reuses an earlier result, so the layers are no chain")
            if not isinstance(result, Tensor):
                raise UnsupportedError("Pipit has no such layer")
            if not args or args[0] is not self.latest:
                raise UnsupportedError("the previous layer's result must be its first argument")
            self._record(name.strip("_"), args, kwargs, result)
        except UnsupportedError as error:
            raise ExportError(
                f"cannot export {self._places[-1]}, which calls `{name}`: {error}"
            ) from None
        self.latest = self._seen[id(result)] = result
        return result

    def _record(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], y: Tensor) -> None:
        x, last = args[0], self.chain[-1] if self.chain else None
        if name in _COPIES and (y.is_floating_point() or y.dtype == x.dtype):
            return
        if "dropout" in name and y.equal(x):
            return
        if name in ("add", "iadd") and last and last.entry["type"] == "linear" and not kwargs:
            # The second half of x @ weight + bias.
            bias = torch.as_tensor(args[1], dtype=torch.float32)
            if bias.numel() not in (1, y[0].numel()) or y.shape != x.shape:
                raise UnsupportedError("only a bias may be added")
            last.entry["bias"] = True
            last.tensors["bias"] = last.tensors.get("bias", 0) + bias.flatten().expand(y[0].numel())
            return
        if name in _RESHAPES:
            if y.shape == x.shape:
                return
            if y.shape not in ((len(x), x[0].numel()), (x.numel(),) * (x[0].numel() == 1)):
                raise UnsupportedError(f"{list(x.shape)} to {list(y.shape)} is no flattening")
            if x.dim() <= 2:
                return
            found: Found = {"type": "flatten"}, {}
        elif name in READERS:
            try:
                found = READERS[name](*args, **kwargs)
            except TypeError:
                raise UnsupportedError("Pipit does not take these arguments") from None
        else:
            raise UnsupportedError("Pipit has no such layer")
        tensors = {key: tensor for key, tensor in found[1].items() if tensor is not None}
        flags = {key: key in tensors for key in OPTIONAL_TENSORS.get(found[0]["type"], ())}
        self.chain.append(Traced(self._places[-1], found[0] | flags, tensors))
        if found[0]["type"] == "global_pool" and y.dim() == 2:
            self.chain.append(Traced(self._places[-1], {"type": "flatten"}))


def _tensors(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
