"""What every weight format knows."""

from typing import TYPE_CHECKING, Protocol

from pipit_model.formats.packer import Packer, Weights
from pipit_model.formats.role import ORDINARY, Role

if TYPE_CHECKING:
    from torch import Tensor

    from pipit_model.formats.floats import FloatFormat


class WeightFormat(Protocol):
    """A weight [outputs, inputs] may come in any float type and strides."""

    @property
    def name(self) -> str: ...

    @property
    def cache(self) -> "FloatFormat":
        """The type of the keys and values beside such weights."""

    def with_cache(self, cache: "FloatFormat") -> "WeightFormat":
        """Itself, if its name already says what the cache is."""

    def bytes_for(self, parameters: int, sensitive: int = 0) -> int:
        """`sensitive` is how many of the parameters belong to sensitive outputs."""

    def rounded(self, weight: "Tensor", role: Role = ORDINARY) -> "Tensor":
        """The values that the format holds for a weight. Every backend must agree with them."""

    def pack(self, weight: "Tensor", packer: Packer[Weights], role: Role = ORDINARY) -> Weights:
        """Lay a weight out for the C kernels."""
