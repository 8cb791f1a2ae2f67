"""GPTs in plain torch, whose tensors have the names that nanoGPT and Raschka's book give them."""

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN


def attend(q, k, v, heads):
    split = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return (
        functional.scaled_dot_product_attention(*split, is_causal=True).transpose(1, 2).flatten(2)
    )


def group(**members):
    return nn.ModuleDict(members)


class NanoGPT(nn.Module):
    def __init__(self, n_layer, n_head, n_embd, block_size, vocab_size, bias=True, **others):
        super().__init__()
        self.heads, self.activation = n_head, ACT2FN[others.get("activation_function", "gelu")]

        def linear(inputs, outputs):
            return nn.Linear(inputs * n_embd, outputs * n_embd, bias)

        def block():
            return group(
                ln_1=nn.LayerNorm(n_embd, bias=bias),
                attn=group(c_attn=linear(1, 3), c_proj=linear(1, 1)),
                ln_2=nn.LayerNorm(n_embd, bias=bias),
                mlp=group(c_fc=linear(1, 4), c_proj=linear(4, 1)),
            )

        self.transformer = group(
            wte=nn.Embedding(vocab_size, n_embd),
            wpe=nn.Embedding(block_size, n_embd),
            h=nn.ModuleList(block() for _ in range(n_layer)),
            ln_f=nn.LayerNorm(n_embd, bias=bias),
        )
        self.lm_head = nn.Linear(n_embd, vocab_size, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, ids):
        body = self.transformer
        x = body.wte(ids) + body.wpe.weight[: ids.shape[1]]
        for b in body.h:
            x = x + b.attn.c_proj(attend(*b.attn.c_attn(b.ln_1(x)).chunk(3, -1), self.heads))
            x = x + b.mlp.c_proj(self.activation(b.mlp.c_fc(b.ln_2(x))))
        return self.lm_head(body.ln_f(x))


class ScaleAndShift(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return functional.layer_norm(x, self.scale.shape, self.scale, self.shift)


class BookGPT(nn.Module):
    def __init__(self, n_layers, n_heads, emb_dim, context_length, vocab_size, qkv_bias, drop_rate):
        super().__init__()
        self.heads, wide = n_heads, 4 * emb_dim

        def block():
            names = "W_query", "W_key", "W_value"
            att = group(**{name: nn.Linear(emb_dim, emb_dim, qkv_bias) for name in names})
            att.out_proj = nn.Linear(emb_dim, emb_dim)
            att.register_buffer("mask", torch.ones(context_length, context_length).triu(1))
            layers = nn.Linear(emb_dim, wide), nn.GELU("tanh"), nn.Linear(wide, emb_dim)
            norms = {name: ScaleAndShift(emb_dim) for name in ("norm1", "norm2")}
            return group(att=att, ff=group(layers=nn.Sequential(*layers)), **norms)

        self.tok_emb = nn.Embedding(vocab_size, emb_dim)
        self.pos_emb = nn.Embedding(context_length, emb_dim)
        self.trf_blocks = nn.ModuleList(block() for _ in range(n_layers))
        self.final_norm = ScaleAndShift(emb_dim)
        self.out_head = nn.Linear(emb_dim, vocab_size, bias=False)

    def forward(self, ids):
        x = self.tok_emb(ids) + self.pos_emb.weight[: ids.shape[1]]
        for b in self.trf_blocks:
            qkv = (matrix(b.norm1(x)) for matrix in (b.att.W_query, b.att.W_key, b.att.W_value))
            x = x + b.att.out_proj(attend(*qkv, self.heads))
            x = x + b.ff.layers(b.norm2(x))
        return self.out_head(self.final_norm(x))
