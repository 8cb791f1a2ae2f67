"""The sizes that the formats and the backends that pack them agree on."""

# csrc/kernels.h has the same numbers.
BLOCK = 256  # inputs whose integers share a float32 scale
GROUP = 64  # outputs that lie together
SPAN = 32  # the inputs of a rotated matrix are padded to a multiple of this

SHORT_HEAD_FROM = 4096  # tokens; a smaller head costs less than choosing among them
