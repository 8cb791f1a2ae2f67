"""The config keys and tensor names that most families took over from Llama."""

from collections.abc import Callable
from dataclasses import replace

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS, Part, PartFinder
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.rope import Rope, read_rope
from pipit_model.decoders.layout import BlockLayout, DecoderLayout, find_tokens_and_head
from pipit_model.decoders.spec import DecoderSpec, LayerSpec


class LlamaLike:
    """A family changes what these methods return."""

    def __init__(self, config: Config, index: TensorIndex) -> None:
        self.config = config
        self.find = PartFinder(index, "" if "norm.weight" in index else "model.")
        self.width, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        if self.heads % self.kv_heads:
            wanted = f"a divisor of num_attention_heads, {self.heads}"
            raise config.error("num_key_value_heads", wanted)
        self.head_dim = config.size("head_dim", self.width // self.heads)
        self.ffn_width, self.vocab_size = (
            config.size("intermediate_size"),
            config.size("vocab_size"),
        )
        self.context = config.size("max_position_embeddings", 2048)

    def layout(self, block: Callable[[str], BlockLayout]) -> DecoderLayout:
        """`block` is given the start of a layer's names."""
        blocks = tuple(block(f"layers.{n}.") for n in range(self.config.size("num_hidden_layers")))
        tokens, head = find_tokens_and_head(
            self.find.index,
            f"{self.find.prefix}embed_tokens.weight",
            (self.vocab_size, self.width),
            tied=self.config.flag("tie_word_embeddings", False),
        )
        return DecoderLayout(tokens, None, blocks, self.norm("norm"), head)

    def block(
        self, at: str, qkv_bias: bool = False, out_bias: bool = False, ffn_bias: bool = False
    ) -> BlockLayout:
        matrix, width, wide = self.find.matrix, self.width, self.ffn_width
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        q = matrix(f"{at}self_attn.q_proj", queries, width, bias=qkv_bias)
        kv = matrix([f"{at}self_attn.{name}_proj" for name in "kv"], keys, width, bias=qkv_bias)
        return BlockLayout(
            attention_norm=self.norm(f"{at}input_layernorm"),
            qkv=Part(q.weights + kv.weights, q.biases + kv.biases),
            attention_out=matrix(f"{at}self_attn.o_proj", width, queries, bias=out_bias),
            ffn_norm=self.norm(f"{at}post_attention_layernorm"),
            ffn_gate=matrix(f"{at}mlp.gate_proj", wide, width, bias=ffn_bias),
            ffn_up=matrix(f"{at}mlp.up_proj", wide, width, bias=ffn_bias),
            ffn_down=matrix(f"{at}mlp.down_proj", width, wide, bias=ffn_bias),
        )

    def block_with_biases(self, at: str) -> BlockLayout:
        in_attention = self.config.flag("attention_bias", False)
        return self.block(at, in_attention, in_attention, self.config.flag("mlp_bias", False))

    def block_with_head_norms(self, at: str) -> BlockLayout:
        has_bias = self.config.flag("attention_bias", False)
        query, key = (self.norm(f"{at}self_attn.{name}_norm", self.head_dim) for name in "qk")
        return replace(self.block(at, has_bias, has_bias), query_norm=query, key_norm=key)

    def norm(self, name: str, width: int | None = None) -> Part:
        return self.find.matrix(name, width or self.width, bias=False)

    def spec(
        self, layout: DecoderLayout, window: int | None = None, rope: Rope | None = None
    ) -> DecoderSpec:
        """With all layers alike."""
        rope = rope or read_rope(self.config, self.head_dim, self.context)
        activation = self.config.choice("hidden_act", ACTIVATIONS, "silu")
        layer = LayerSpec(activation, self.head_dim**-0.5, rope.rotation, window)
        return DecoderSpec(
            vocab_size=self.vocab_size,
            context_length=self.context,
            width=self.width,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            norm="rms",
            norm_epsilon=self.config.positive("rms_norm_eps", 1e-6),
            layers=(layer,) * len(layout.blocks),
            short_length=rope.short_length,
        )
