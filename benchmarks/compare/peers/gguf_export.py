"""Writes GPT-2 and SmolLM2 checkpoints in llama.cpp's format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors import safe_open

_FORMATS = {
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_ARCHITECTURES = {"gpt2": gguf.MODEL_ARCH.GPT2, "llama": gguf.MODEL_ARCH.LLAMA}


def export_gguf(checkpoint: Path, target: Path, weight_format: str) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    family = config["model_type"]
    matrix_type, file_type = _FORMATS[weight_format]
    writer = gguf.GGUFWriter(target, family)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    shape = _shape_of(config)
    for key, value in shape.items():
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"{family}.{key}", value)
    _write_tokenizer(writer, checkpoint, config)

    renamer = gguf.TensorNameMap(_ARCHITECTURES[family], int(shape["block_count"]))
    for source_name, values in _weights(checkpoint, config):
        name = renamer.get_name(source_name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise ValueError(f"GGUF has no name for the tensor {source_name}")
        # As in llama-quantize, vectors and the position table stay exact.
        is_matrix = values.ndim == 2 and name != "position_embd.weight"
        kind = matrix_type if is_matrix else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _shape_of(config: dict[str, Any]) -> dict[str, int | float]:
    if config["model_type"] == "gpt2":
        return {
            "block_count": config["n_layer"],
            "context_length": config["n_positions"],
            "embedding_length": config["n_embd"],
            "feed_forward_length": config.get("n_inner") or 4 * config["n_embd"],
            "attention.head_count": config["n_head"],
            "attention.layer_norm_epsilon": float(config["layer_norm_epsilon"]),
        }
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.freq_base": float(config["rope_theta"]),
    }


def _write_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text(encoding="utf-8"))
    pieces = [""] * config["vocab_size"]
    kinds = [gguf.TokenType.NORMAL] * len(pieces)
    for piece, token_id in tokenizer["model"]["vocab"].items():
        pieces[token_id] = piece
    for added in tokenizer["added_tokens"]:
        pieces[added["id"]], kinds[added["id"]] = added["content"], gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")  # llama.cpp's name for byte-level BPE
    writer.add_tokenizer_pre({"gpt2": "gpt-2", "llama": "smollm"}[config["model_type"]])
    writer.add_token_list(pieces)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer, quiet=True)


def _weights(checkpoint: Path, config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    # Through torch, since numpy has no bfloat16.
    with safe_open(checkpoint / "model.safetensors", framework="pt") as stored:
        for name in stored.keys():  # noqa: SIM118 (it is not a mapping)
            values = stored.get_tensor(name).float().numpy()
            layer = name.split(".")[-2]
            if layer == "attn":  # GPT-2's stored causal mask
                continue
            if layer in ("c_attn", "c_proj", "c_fc"):  # these keep one output in each column
                values = values.T
            elif layer in ("q_proj", "k_proj"):
                head_size = config["hidden_size"] // config["num_attention_heads"]
                values = values[_rotary_order(len(values), head_size)]
            yield name, values


def _rotary_order(rows: int, head_size: int) -> list[int]:
    """transformers rotates row i of a head with row i + half; llama.cpp, neighbouring rows."""
    half = head_size // 2
    return [
        head + pair + side
        for head in range(0, rows, head_size)
        for pair in range(half)
        for side in (0, half)
    ]
