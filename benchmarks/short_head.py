"""How often the short head draws another token than the whole head does, with the same noise."""

import argparse
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from benchmarks.compare.contenders import MODELS
from benchmarks.divergence import load_decoder, read_whole
from pipit_model.checkpoint.source import locate
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.decoders.decoder import Decoder
from pipit_model.kernels.sampling import SamplingParams
from pipit_model.kernels.sampling_state import Draws, SamplingState
from pipit_server.bench.passages import PASSAGES
from pipit_server.kinds import checkpoint_type

SETTINGS = {
    "greedy": SamplingParams(temperature=0),
    "temperature 1": SamplingParams(),
    "temperature 0.3": SamplingParams(temperature=0.3),
    "temperature 1.5": SamplingParams(temperature=1.5),
    "top-k 20, top-p 0.8": SamplingParams(temperature=0.7, top_k=20, top_p=0.8),
    "top-k 40, top-p 0.95": SamplingParams(temperature=0.8, top_k=40, top_p=0.95),
    "top-k 50, penalties": SamplingParams(top_k=50, repetition_penalty=1.3, presence_penalty=1),
    "top-k 200": SamplingParams(top_k=200),
}


def count_differences(decoder: Decoder[Any], passages: list[list[int]]) -> Counter[str]:
    """By setting, over one draw after each token of each passage."""
    differing = Counter(dict.fromkeys(SETTINGS, 0))
    for seed, ids in enumerate(passages):
        states = read_whole(decoder, ids)
        logits, positions = decoder.logits(states), decoder.kernels.arange(len(ids)) + 1
        draws = Draws(0 * positions, positions)
        state = SamplingState(1, len(ids), decoder.spec.vocab_size, decoder.kernels)
        for name, params in SETTINGS.items():
            state.assign(0, replace(params, seed=seed), ids, 1)
            whole = decoder.kernels.sample(logits, state, draws).tokens
            state.write_tokens(0, 0, ids)  # which those draws have overwritten
            differing[name] += int((decoder.draw(states, state, draws).tokens != whole).sum())
    return differing


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.short_head", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=[MODELS["gpt2"], MODELS["smollm2"]], metavar="MODEL")
    add("--dtype", default="int16")
    add("--texts", type=Path, help='JSON lines with a "text" (default: those of `pipit bench`)')
    add("--passages", type=int, help="how many of them to read")
    args = parser.parse_args()
    texts = list(PASSAGES)
    if args.texts:
        texts = [json.loads(line)["text"] for line in args.texts.read_bytes().splitlines()]
    for model in args.models:
        folder = locate(model, checkpoint_type)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        passages = [tokenizer.encode(text).ids for text in texts[: args.passages]]
        decoder = load_decoder(DecoderCheckpoint.open(folder), args.dtype)
        differing, draws = count_differences(decoder, passages), sum(map(len, passages))
        for name, count in differing.items():
            print(f"{model} {name:>22}: {count} of {draws:,}")
        print(f"{model} {'all':>22}: {differing.total()} of {draws * len(SETTINGS):,}", flush=True)


if __name__ == "__main__":
    main()
