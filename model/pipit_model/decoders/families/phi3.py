"""Phi-3, Phi-3.5 and Phi-4-mini: Llama with joined matrices, partial rotation and LongRoPE."""

from functools import partial

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.rope import read_rope
from pipit_model.decoders.layout import (
    AttentionLayout,
    BlockLayout,
    DecoderLayout,
    JoinedLayout,
)
from pipit_model.decoders.spec import DecoderSpec


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    model = LlamaLike(config, index)
    matrix, width, wide = partial(model.find.matrix, bias=False), model.width, model.ffn_width
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim

    def block(at: str) -> BlockLayout:
        both = matrix(f"{at}mlp.gate_up_proj", 2 * wide, width)
        qkv = matrix(f"{at}self_attn.qkv_proj", queries + 2 * keys, width)
        mixer = AttentionLayout(qkv, matrix(f"{at}self_attn.o_proj", width, queries))
        down = matrix(f"{at}mlp.down_proj", width, wide)
        return model.block(at, mixer, JoinedLayout(both, down).apart())

    layout = model.layout(block)
    # The first checkpoints call LongRoPE by other names.
    names = {"default": "default", "longrope": "longrope", "su": "longrope", "yarn": "longrope"}
    rope = read_rope(config, model.head_dim, model.context, may_be_partial=True, names=names)
    return model.spec(config.optional_size("sliding_window"), rope), layout
