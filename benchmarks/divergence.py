"""How far each weight format's predictions are from those of transformers in float32."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor

from benchmarks.compare.contenders import MODELS
from pipit_model.checkpoint.source import locate
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.decoders.decoder import Decoder
from pipit_model.decoders.roles import value_ranges
from pipit_model.kernels.arrays import Array
from pipit_model.kernels.batch import Batch
from pipit_model.kernels.definitions import CPU, pages_for
from pipit_model.kernels.formats import FORMATS
from pipit_model.kernels.selection import choose_kernels
from pipit_server.bench.passages import PASSAGES
from pipit_server.engine.host import default_threads
from pipit_server.kinds import checkpoint_type

Predict = Callable[[list[int]], Tensor]  # gives the logits [T, vocab]


def divergences(folder: Path, texts: list[str], dtypes: list[str]) -> dict[str, float]:
    """Each one's KL divergence in nats, as a mean over all the positions of the texts.

    In place of a dtype, the path of a GGUF file has llama.cpp run that file.
    """
    checkpoint = DecoderCheckpoint.open(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    passages = [tokenizer.encode(text).ids[: checkpoint.spec.context_length] for text in texts]
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    longest = max(map(len, passages))
    predictors = {
        dtype: _pipit(checkpoint, dtype) if dtype in FORMATS else _llama_cpp(dtype, longest)
        for dtype in dtypes
    }
    totals = dict.fromkeys(dtypes, 0.0)
    for ids in filter(None, passages):
        with torch.inference_mode():
            exact = reference(torch.tensor([ids])).logits[0].double().log_softmax(1)  # [T, vocab]
        for dtype, predict in predictors.items():
            theirs = predict(ids).double().log_softmax(1)
            totals[dtype] += float((exact.exp() * (exact - theirs)).sum())
    return {dtype: total / sum(map(len, passages)) for dtype, total in totals.items()}


def _pipit(checkpoint: DecoderCheckpoint, dtype: str) -> Predict:
    decoder = load_decoder(checkpoint, dtype)
    return lambda ids: torch.as_tensor(decoder.logits(read_whole(decoder, ids)))


def load_decoder(checkpoint: DecoderCheckpoint, dtype: str) -> Decoder[Any]:
    spec, layout = checkpoint.spec, checkpoint.layout
    kernels = choose_kernels(CPU, dtype, default_threads(), value_ranges(spec, layout))
    return Decoder(spec, layout, kernels)


def _llama_cpp(path: str, context: int) -> Predict:
    import llama_cpp

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), default_threads())
    model = llama_cpp.Llama(path, n_ctx=context, logits_all=True, verbose=False, **threads)

    def predict(ids: list[int]) -> Tensor:
        model.reset()
        model.eval(ids)
        return torch.tensor(model.scores[: len(ids)])

    return predict


def read_whole(decoder: Decoder[Any], ids: list[int]) -> Array:
    """The states [T, width] of one text."""

    def ints(values: Any) -> Array:
        return decoder.kernels.from_host(np.array(values, np.int32))

    count, pages = len(ids), pages_for(len(ids))
    every = ints(range(count))
    batch = Batch(every, every, ints([0, count]), ints([count]), ints([range(pages)]), every, count)
    return decoder.forward(ints(ids), batch, decoder.new_cache(pages))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.divergence", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=[MODELS["gpt2"], MODELS["smollm2"]], metavar="MODEL")
    add("--dtypes", nargs="+", choices=FORMATS, default=list(FORMATS))
    add("--gguf", nargs="+", default=[], help="files of the one MODEL, for llama-cpp-python")
    add("--texts", type=Path, help='JSON lines with a "text" (default: those of `pipit bench`)')
    add("--passages", type=int, default=50, help="how many of them to read")
    args = parser.parse_args()
    texts = list(PASSAGES)
    if args.texts:
        texts = [json.loads(line)["text"] for line in args.texts.read_bytes().splitlines()]
    for model in args.models:
        measured = divergences(
            locate(model, checkpoint_type), texts[: args.passages], args.dtypes + args.gguf
        )
        for dtype, divergence in measured.items():
            print(f"{model} {dtype:>8} {divergence:.6f}", flush=True)


if __name__ == "__main__":
    main()
