"""What a checkpoint tells about the sizes of a model's activations, before it has run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ValueRanges:
    saved_as: str = "F32"  # the type of its matrices, as safetensors names it
    has_gates: bool = False  # in its feed-forward layers
    overflows_float16: bool = False  # as models of its family have been seen to
    has_large_keys: bool = False  # which may vary too much for an 8-bit KV cache

    @property
    def fits_float16(self) -> bool:
        """Whether the inputs of its products are known to stay below 65,504.

        Without gates, each is one product away from a norm, which bounds it. A gate multiplies two
        such values, so then the only evidence is that the model was published in float16.
        """
        return not self.overflows_float16 and (not self.has_gates or self.saved_as == "F16")
