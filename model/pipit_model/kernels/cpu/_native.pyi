from typing import Any, TypeAlias

# A tensor as a DLPack capsule. csrc/kernels.h has the shapes.
_Tensor: TypeAlias = Any
_Norm: TypeAlias = tuple[bool, _Tensor, _Tensor | None, float]  # centred, weight, bias, epsilon

def variants() -> list[str]: ...
def linear(
    variant: int,
    threads: int,
    x: _Tensor,
    weights: _Tensor,
    outputs: int,
    bias: _Tensor | None,
    activation: int,
    factor: _Tensor | None,
    residual: _Tensor | None,
    out: _Tensor,
    /,
) -> None: ...
def embed(
    variant: int,
    threads: int,
    ids: _Tensor,
    weights: _Tensor,
    outputs: int,
    residual: _Tensor | None,
    out: _Tensor,
    /,
) -> None: ...
def norm(variant: int, threads: int, x: _Tensor, params: _Norm, out: _Tensor, /) -> None: ...
def store(
    variant: int,
    threads: int,
    qkv: _Tensor,
    keys: _Tensor,
    values: _Tensor,
    positions: _Tensor,
    slots: _Tensor,
    cos: _Tensor | None,
    sin: _Tensor | None,
    query_norm: _Norm | None,
    key_norm: _Norm | None,
    queries: _Tensor,
    /,
) -> None: ...
def attention(
    variant: int,
    threads: int,
    queries: _Tensor,
    keys: _Tensor,
    values: _Tensor,
    query_start: _Tensor,
    kv_len: _Tensor,
    block_table: _Tensor,
    scale: float,
    out: _Tensor,
    /,
) -> None: ...
def sample(variant: int, threads: int, drawable: int, /, *tensors: _Tensor | None) -> None: ...
