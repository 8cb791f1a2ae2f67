"""Finds the layers in a module by watching the torch calls of one forward pass.

So it does not matter whether a layer is written as a module, a function or a method.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipit_model.classifiers.errors import ExportError
from pipit_model.classifiers.export.torch_calls import READERS, Found, UnsupportedError
from pipit_model.classifiers.layers import INPUT

_RESHAPES = ("flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze", "getitem")
_SPREADS = ("expand", "expand_as")
_JOINS = {
    **dict.fromkeys(("add", "iadd", "radd"), "add"),
    **dict.fromkeys(("mul", "imul", "rmul", "multiply"), "multiply"),
    **dict.fromkeys(("cat", "concat", "concatenate"), "concatenate"),
}
_COPIES = ("contiguous", "clone", "detach", "float", "to", "type", "type_as")
_READS_VALUES = ("__bool__", "__int__", "__float__", "item", "tolist", "numpy", "__array__")


@dataclass
class Traced:
    """An entry of config.json's `layers`, with its tensors."""

    place: str
    entry: dict[str, Any]
    tensors: dict[str, Tensor]


def trace(module: nn.Module, example: Tensor) -> list[Traced]:
    """Besides the format's layers, there may be `softmax` and `log_softmax`."""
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
    if tracer.numbers.get(id(result)) != len(tracer.layers) - 1:
        raise ExportError(
            f"the module must return its last layer's tensor, not another {type(result).__name__}"
        )
    return tracer.layers


class _Tracer(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.layers: list[Traced] = []
        self.numbers = {id(x): INPUT}  # for each tensor, the layer whose result it is
        self._held = [x]  # so that no id is used twice
        self._shapes = {INPUT: x.shape}  # as the format has them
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
        inputs = [t for t in _tensors([*args, *kwargs.values()]) if id(t) in self.numbers]
        changes_input = name == "__setitem__" or name in _READS_VALUES
        if not inputs or not (changes_input or any(True for _ in _tensors([result]))):
            return result  # work on the weights, or a question about a shape
        try:
            if not isinstance(result, Tensor):
                raise UnsupportedError("Pipit has no such layer")
            number = self._record(name.strip("_"), inputs, args, kwargs, result)
        except UnsupportedError as error:
            raise ExportError(
                f"cannot export {self._places[-1]}, which calls `{name}`: {error}"
            ) from None
        self.numbers[id(result)] = number
        self._held.append(result)
        return result

    def _record(
        self,
        name: str,
        inputs: list[Tensor],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        y: Tensor,
    ) -> int:
        """Gives the number of the layer whose result `y` is."""
        sources, join = [self.numbers[id(x)] for x in inputs], _JOINS.get(name)
        x, source = inputs[0], sources[0]
        if join == "concatenate":
            if y.dim() < 2 or y.shape[1] != sum(x.shape[1] for x in inputs):
                raise UnsupportedError("it must join layers' results, along their channels")
            return self._append(({"type": join}, {}), sources, y)
        if join and (kwargs or len(args) != 2):
            raise UnsupportedError("Pipit does not take these arguments")
        if join and len(inputs) == 2:
            sources.sort(key=lambda source: -self._shapes[source].numel())
            return self._append(({"type": join}, {}), sources, y)
        if not args or args[0] is not x:
            raise UnsupportedError("the previous layer's result must be its first argument")
        if name in _COPIES and (y.is_floating_point() or y.dtype == x.dtype):
            return source
        if ("dropout" in name and y.equal(x)) or (name in _SPREADS and x.shape[2:] == (1, 1)):
            return source
        if name in _RESHAPES:
            return self._reshape(source, x, y)
        if len(inputs) > 1:
            raise UnsupportedError("results can only be added, multiplied or concatenated")
        is_latest = source == len(self.layers) - 1 >= 0
        if join == "add" and is_latest and self.layers[-1].entry["type"] == "linear":
            self._add_bias(torch.as_tensor(args[1], dtype=torch.float32), x, y)
            return source
        if name not in READERS:
            raise UnsupportedError("Pipit has no such layer")
        try:
            found = READERS[name](*args, **kwargs)
        except TypeError:
            raise UnsupportedError("Pipit does not take these arguments") from None
        if found[0]["type"] != "global_pool" or y.dim() == 4:
            return self._append(found, [source], y)
        return self._reshape(self._append(found, [source], y[..., None, None]), y, y)

    def _add_bias(self, bias: Tensor, x: Tensor, y: Tensor) -> None:
        """The second half of x @ weight + bias."""
        if bias.numel() not in (1, y[0].numel()) or y.shape != x.shape:
            raise UnsupportedError("only a bias may be added")
        last = self.layers[-1]
        last.entry["bias"] = True
        last.tensors["bias"] = last.tensors.get("bias", 0) + bias.flatten().expand(y[0].numel())

    def _reshape(self, source: int, x: Tensor, y: Tensor) -> int:
        if x.numel() != y.numel() or not y.flatten().equal(x.flatten()):
            raise UnsupportedError("it takes a part of a result, or reorders it")
        items, *sizes = shape = self._shapes[source]
        flat = (items, shape.numel() // items)
        if y.shape == flat or (y.shape == (items,) and flat[1] == 1):
            if len(sizes) == 1:
                return source
            return self._append(({"type": "flatten"}, {}), [source], y.view(flat))
        if y.shape == (*flat, 1, 1) and len(sizes) == 1:
            return self._append(({"type": "unflatten"}, {}), [source], y)
        if y.shape not in (shape, (*flat, 1)):  # the second is half way between the two forms
            raise UnsupportedError(f"{list(x.shape)} to {list(y.shape)} is no flattening")
        return source

    def _append(self, found: Found, sources: list[int], y: Tensor) -> int:
        number, (entry, given) = len(self.layers), found
        tensors = {key: tensor for key, tensor in given.items() if tensor is not None}
        entry |= {key: False for key in given if key not in tensors}  # such as `bias`
        if sources != [number - 1]:
            entry["inputs"] = sources
        self.layers.append(Traced(self._places[-1], entry, tensors))
        self._shapes[number] = y.shape if y.dim() > 1 else torch.Size((len(y), 1))
        return number


def _tensors(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
