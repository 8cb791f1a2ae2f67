"""The config keys and tensor names that most families took over from Llama."""

from collections.abc import Callable
from dataclasses import replace

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS, Part, PartFinder
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.rope import Rope, read_rope
from pipit_model.decoders.layout import (
    AnyFeedForward,
    AttentionLayout,
    BlockLayout,
    DecoderLayout,
    ExpertsLayout,
    FeedForwardLayout,
    MixerLayout,
    find_tokens_and_head,
)
from pipit_model.decoders.spec import Attention, BlockSpec, DecoderSpec, FeedForward
from pipit_model.kernels.definitions import MOST_EXPERTS, Experts


class LlamaLike:
    """Reads a config as Llama's. A family replaces whatever differs in the results."""

    def __init__(self, config: Config, index: TensorIndex) -> None:
        self.config = config
        self.find = PartFinder(index, "" if "norm.weight" in index else "model.")
        self.width = config.size("hidden_size")
        self.heads = heads = config.size("num_attention_heads")
        self.kv_heads = config.divisor("num_key_value_heads", heads, "num_attention_heads", heads)
        self.head_dim = config.size("head_dim", self.width // self.heads)
        self.vocab_size, self.layers = config.size("vocab_size"), config.layer_count()
        self.ffn_width = config.size("intermediate_size")
        self.context = config.size("max_position_embeddings", 2048)

    def layout(self, block: Callable[[str], BlockLayout]) -> DecoderLayout:
        """`block` is called with the prefix of each layer's names, such as `layers.0.`."""
        blocks = tuple(block(f"layers.{n}.") for n in range(self.layers))
        tokens, head = find_tokens_and_head(
            self.find.index,
            f"{self.find.prefix}embed_tokens.weight",
            (self.vocab_size, self.width),
            tied=self.config.flag("tie_word_embeddings", False),
        )
        return DecoderLayout(tokens, None, blocks, self.norm("norm"), head)

    def block(self, at: str, mixer: MixerLayout, feed_forward: AnyFeedForward) -> BlockLayout:
        before, between = f"{at}input_layernorm", f"{at}post_attention_layernorm"
        return BlockLayout(self.norm(before), mixer, self.norm(between), feed_forward)

    def llama_block(self, at: str, other_ffn: AnyFeedForward | None = None) -> BlockLayout:
        """With the biases that the config asks for."""
        bias, ffn_bias = (self.config.flag(key, False) for key in ("attention_bias", "mlp_bias"))
        mixer = self.attention(at, bias, bias)
        return self.block(at, mixer, other_ffn or self.feed_forward(at, ffn_bias))

    def qwen3_block(self, at: str, experts: ExpertsLayout | None = None) -> BlockLayout:
        """With a norm over each head's query and key."""
        bias = self.config.flag("attention_bias", False)
        query, key = (self.norm(f"{at}self_attn.{name}_norm", self.head_dim) for name in "qk")
        mixer = replace(self.attention(at, bias, bias), query_norm=query, key_norm=key)
        return self.block(at, mixer, experts or self.feed_forward(at))

    def attention(self, at: str, qkv_bias: bool = False, out_bias: bool = False) -> AttentionLayout:
        matrix, width = self.find.matrix, self.width
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        q = matrix(f"{at}self_attn.q_proj", queries, width, bias=qkv_bias)
        kv = matrix([f"{at}self_attn.{name}_proj" for name in "kv"], keys, width, bias=qkv_bias)
        out = matrix(f"{at}self_attn.o_proj", width, queries, bias=out_bias)
        return AttentionLayout(Part(q.weights + kv.weights, q.biases + kv.biases), out)

    def feed_forward(self, at: str, bias: bool = False) -> FeedForwardLayout:
        matrix, width, wide = self.find.matrix, self.width, self.ffn_width
        return FeedForwardLayout(
            gate=matrix(f"{at}mlp.gate_proj", wide, width, bias=bias),
            up=matrix(f"{at}mlp.up_proj", wide, width, bias=bias),
            down=matrix(f"{at}mlp.down_proj", width, wide, bias=bias),
        )

    def experts(self, count_key: str, *, renormalises: bool) -> Experts:
        config = self.config
        count, chosen = config.size(count_key), config.size("num_experts_per_tok")
        if count > MOST_EXPERTS:
            raise config.error(count_key, f"at most {MOST_EXPERTS}")
        if chosen > count:
            raise config.error("num_experts_per_tok", f"at most {count_key}, {count}")
        activation = config.choice("hidden_act", ACTIVATIONS, "silu")
        return Experts(activation, count, chosen, renormalises)

    def norm(self, name: str, width: int | None = None) -> Part:
        return self.find.matrix(name, width or self.width, bias=False)

    def spec(
        self, window: int | None = None, rope: Rope | None = None, scale: float | None = None
    ) -> DecoderSpec:
        """With all layers alike."""
        rope = rope or read_rope(self.config, self.head_dim, self.context)
        scale = scale or self.head_dim**-0.5
        mixer = Attention(self.heads, self.kv_heads, self.head_dim, scale, rope.rotation, window)
        feed_forward = FeedForward(self.config.choice("hidden_act", ACTIVATIONS, "silu"))
        return DecoderSpec(
            vocab_size=self.vocab_size,
            context_length=self.context,
            width=self.width,
            norm="rms",
            norm_epsilon=self.config.positive("rms_norm_eps", 1e-6),
            layers=(BlockSpec(mixer, feed_forward),) * self.layers,
            short_length=rope.short_length,
        )
