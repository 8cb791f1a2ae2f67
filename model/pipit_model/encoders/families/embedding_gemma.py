"""EmbeddingGemma: Gemma 3 without the causal mask, and with half of its window on each side."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families import gemma3
from pipit_model.decoders.layout import AttentionLayout, BlockLayout, FeedForwardLayout
from pipit_model.decoders.spec import Attention, FeedForward
from pipit_model.encoders.layout import EncoderBlock, EncoderLayout

_FLAG = "use_bidirectional_attention"


def recognises(config: Config) -> bool:
    return config.get("model_type") == "gemma3_text" and bool(config.get(_FLAG))


def describe(config: Config, index: TensorIndex) -> EncoderLayout:
    causal = {**config.values, _FLAG: False, "tie_word_embeddings": True}
    spec, layout = gemma3.describe(Config(config.path, causal), index)
    attention, feed_forward = spec.attentions[0], spec.layers[0].feed_forward
    assert isinstance(feed_forward, FeedForward)
    return EncoderLayout(
        width=spec.width,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        score_scale=attention.scale,
        context_length=spec.context_length,
        activation=feed_forward.activation,
        norm=spec.norm,
        norm_epsilon=spec.norm_epsilon,
        norm_offset=spec.norm_offset,
        norms_after=False,
        tokens=layout.tokens,
        embedding_scale=spec.embedding_scale,
        blocks=tuple(map(_block, spec.attentions, layout.blocks)),
        final_norm=layout.final_norm,
        has_outliers=True,
        overflows_float16=True,
    )


def _block(attention: Attention, parts: BlockLayout) -> EncoderBlock:
    mixer, feed_forward = parts.mixer, parts.feed_forward
    assert isinstance(mixer, AttentionLayout) and isinstance(feed_forward, FeedForwardLayout)
    return EncoderBlock(
        attention_norm=parts.mixer_norm,
        qkv=mixer.qkv,
        query_norm=mixer.query_norm,
        key_norm=mixer.key_norm,
        attention_out=mixer.out,
        attention_out_norm=parts.mixer_out_norm,
        ffn_norm=parts.ffn_norm,
        ffn_gate=feed_forward.gate,
        ffn_up=feed_forward.up,
        ffn_down=feed_forward.down,
        ffn_out_norm=parts.ffn_out_norm,
        reach=None if attention.window is None else attention.window // 2,
        rotation=attention.rotation,
    )
