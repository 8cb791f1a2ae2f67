"""How a backend makes and moves its arrays. The C kernels' are numpy's, and the others' torch's."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from pipit_model.kernels.definitions import Device

# A backend's own array. Code that serves every backend may use only what numpy and torch spell
# alike: `shape`, `ndim`, `len`, `reshape`, `swapaxes`, `clip`, indexing and arithmetic. Operands
# and indices must be plain numbers or that backend's arrays, since a GPU cannot read the host's.
Array = Any
HostArray = NDArray[Any]
DType = Any  # numpy's, or the `dtype` of one of the backend's arrays
RowReduction = Literal["sum", "max"]


class Arrays(Protocol):
    """Every result is contiguous. Only `from_host`, `to_host` and `pool_rows` wait for a GPU."""

    out_of_memory: type[Exception]  # what it raises when the device is full

    @property
    def device(self) -> Device: ...

    def computing(self) -> AbstractContextManager[object]:
        """Forward passes run in this. It turns off torch's autograd, and numpy's NaN warnings."""

    def empty(self, shape: Sequence[int], dtype: DType) -> Array: ...

    def arange(self, count: int) -> Array:
        """In int32."""

    def from_host(self, values: HostArray, dtype: DType = None) -> Array:
        """Always a copy, so that a model does not change with the file that was mapped."""

    def to_host(self, x: Array) -> HostArray:
        """It may share the memory of x."""

    def write(self, target: Array, values: Sequence[float]) -> None:
        """target[:] = values"""

    def astype(self, x: Array, dtype: DType) -> Array:
        """From one float type to another. It may be x itself."""

    def contiguous(self, x: Array) -> Array: ...

    def concatenate(self, parts: Sequence[Array], axis: int = 0) -> Array: ...

    def take_rows(self, x: Array, rows: Array) -> Array: ...

    def searchsorted(self, ascending: Array, values: Array) -> Array:
        """For each of the values, how many of `ascending` are no larger."""

    def pool_rows(
        self, x: Array, firsts: HostArray, ends: HostArray, reduce: RowReduction
    ) -> Array:
        """Row b comes from x[firsts[b] : ends[b]], which are added in their order."""

    def normalize_rows(self, x: Array) -> Array:
        """Scales each to a length of one, in float64, and gives float32."""
