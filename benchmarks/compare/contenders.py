"""Who is compared, and with which settings."""

import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal

from benchmarks.compare.machine import features
from pipit_server.bench.errors import BenchError

MODELS = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}

Engine = Literal["pipit", "llama.cpp", "ik_llama.cpp", "openvino", "ctranslate2", "transformers"]
Precision = Literal["16-bit", "int8", "4-bit"]  # peers with fp32 weights compete in the first class


@dataclass(frozen=True)
class Contender:
    name: str
    engine: Engine
    precision: Precision
    file_format: str | None = None  # as peers/export.py names it; Pipit reads the checkpoint
    flags: str = ""
    # Added to `flags`. A peer is restarted wherever other settings serve it better.
    flags_by_workload: dict[str, str] = field(default_factory=dict)
    trial_flags: str = ""  # these come last, so they win
    model: str = "gpt2"

    @property
    def is_server(self) -> bool:
        return self.engine in ("pipit", "llama.cpp", "ik_llama.cpp")

    def flags_for(self, workload: str) -> str:
        parts = (self.flags, self.flags_by_workload.get(workload), self.trial_flags)
        return " ".join(part for part in parts if part)

    def with_flags(self, flags: str) -> "Contender":
        """A trial of other settings, which gets a row of its own in the report."""
        return replace(self, name=f"{self.name} {flags}", trial_flags=flags)


def _smollm2(contender: Contender) -> Contender:
    name = f"smollm2-{contender.name}"
    return replace(contender, name=name, model="smollm2")


def _in_four_bits(contender: Contender, name: str, **changes: str) -> Contender:
    return replace(contender, name=f"1.7b-{name}", model="1.7b", precision="4-bit", **changes)


# The peers' settings suit two Zen 5 cores. To try others, select a contender with more flags.
_LLAMA_CPP = Contender(
    "llama.cpp-f16",
    "llama.cpp",
    "16-bit",
    "gguf-f16",
    flags="--flash-attn on",
    flags_by_workload={
        **dict.fromkeys(("solo", "natural", "prose", "copy"), "-np 1 -c 1024"),
        "few": "-np 4 -c 4096 --kv-unified",
        "task": "-np 3 -c 3072 --kv-unified",  # a slot keeps each task's system prompt
        "crowd": "-np 16 -c 16384 --kv-unified",
        "deep": "-np 1 -c 8192",
        # Slots do not share a prefix, so each further one computes it again.
        **dict.fromkeys(("long", "prefix"), "-np 4 -c 4096 --no-kv-unified"),
        "stall": "-np 8 -c 8192 --no-kv-unified -b 128",  # a short step makes a short stall
    },
)
_LLAMA_CPP_Q8 = replace(_LLAMA_CPP, name="llama.cpp-q8", precision="int8", file_format="gguf-q8_0")
# It does not run GPT-2.
_IK_LLAMA_CPP = Contender(
    "ik_llama.cpp-f16",
    "ik_llama.cpp",
    "16-bit",
    "gguf-f16",
    flags="--run-time-repack --flash-attn on",
    flags_by_workload={
        workload: re.sub(r" --(no-)?kv-unified", "", flags)  # which it lacks
        for workload, flags in _LLAMA_CPP.flags_by_workload.items()
    },
)
_IK_LLAMA_CPP_Q8 = replace(
    _IK_LLAMA_CPP,
    name="ik_llama.cpp-q8",
    precision="int8",
    file_format="gguf-q8_0",
    flags=f"{_IK_LLAMA_CPP.flags} -ctk q8_0",
)
_ROOMY = "--batch-tokens 1024 --cache-gb 1"
_HAS_BF16 = "avx512_bf16" in features()
_U8_KEYS = "--property KV_CACHE_PRECISION u8"
_FLOAT_KEYS = f"--property KV_CACHE_PRECISION {'bf16' if _HAS_BF16 else 'f32'}"
_OPENVINO = Contender(
    "openvino-fp16",
    "openvino",
    "16-bit",
    "openvino-fp16",
    flags=f"{_ROOMY} {_FLOAT_KEYS}",
    flags_by_workload=dict.fromkeys(("few", "crowd", "prefix"), _U8_KEYS) if _HAS_BF16 else {},
)
_OPENVINO_INT8 = Contender(
    "openvino-int8",
    "openvino",
    "int8",
    "openvino-int8",
    flags=f"{_ROOMY} --property DYNAMIC_QUANTIZATION_GROUP_SIZE 256 {_U8_KEYS}",
    flags_by_workload={"solo": _FLOAT_KEYS} if _HAS_BF16 else {},
)
_CTRANSLATE2 = Contender(
    "ctranslate2-fp32",
    "ctranslate2",
    "16-bit",
    "ctranslate2-float32",
    flags_by_workload=dict.fromkeys(("crowd", "long", "prefix"), "--replicas 2"),
)
_PIPIT = Contender("pipit", "pipit", "16-bit")
_PIPIT_NOSPEC = replace(_PIPIT, name="pipit-nospec", flags="--speculation off")
_PIPIT_INT8_NOSPEC = Contender(
    "pipit-int8-nospec", "pipit", "int8", flags="--dtype int8 --speculation off"
)

# Pipit and its peers take turns, so that a slow spell of the machine falls on both.
CONTENDERS = (
    _PIPIT,
    _LLAMA_CPP,
    _OPENVINO,
    _PIPIT_NOSPEC,
    _CTRANSLATE2,
    Contender("transformers-fp32", "transformers", "16-bit", "transformers"),
    Contender("pipit-int8", "pipit", "int8", flags="--dtype int8"),
    _LLAMA_CPP_Q8,
    _OPENVINO_INT8,
    _PIPIT_INT8_NOSPEC,
    replace(
        _CTRANSLATE2, name="ctranslate2-int8", precision="int8", file_format="ctranslate2-int8"
    ),
    _smollm2(_LLAMA_CPP),
    _smollm2(_PIPIT_NOSPEC),
    _smollm2(replace(_OPENVINO, flags_by_workload={})),
    _smollm2(_IK_LLAMA_CPP),
    _smollm2(_LLAMA_CPP_Q8),
    _smollm2(_PIPIT_INT8_NOSPEC),
    _smollm2(_IK_LLAMA_CPP_Q8),
    _smollm2(_OPENVINO_INT8),
    _in_four_bits(_LLAMA_CPP, "llama.cpp-q4_0", file_format="gguf-q4_0"),
    _in_four_bits(_PIPIT, "pipit-int4-nospec", flags="--dtype int4 --speculation off"),
    _in_four_bits(_IK_LLAMA_CPP, "ik_llama.cpp-q4_0", file_format="gguf-q4_0"),
    _in_four_bits(_LLAMA_CPP, "llama.cpp-q4_k_m", file_format="gguf-q4_k_m"),
)


def select_contenders(patterns: list[str]) -> list[Contender]:
    """Each pattern is a name with shell wildcards, and may go on with flags to try."""
    chosen: dict[str, Contender] = {}
    for pattern in patterns:
        wildcard, _, flags = pattern.partition(" ")
        matches = [each for each in CONTENDERS if fnmatchcase(each.name, wildcard)]
        if not matches:
            known = ", ".join(each.name for each in CONTENDERS)
            raise BenchError(f"no contender matches {wildcard!r}; there are {known}")
        for match in matches:
            contender = match.with_flags(flags) if flags else match
            chosen[contender.name] = contender
    return list(chosen.values())
