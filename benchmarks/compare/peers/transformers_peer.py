"""transformers' `generate` in fp32, in static batches."""

import argparse
from pathlib import Path

import torch
import transformers

from benchmarks.compare.peers.job import Job, Request


class TransformersPeer:
    version = f"transformers {transformers.__version__}, torch {torch.__version__}"

    def __init__(self, folder: Path) -> None:
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._model.generation_config.eos_token_id = None

    def generate(self, job: Job) -> list[list[int]]:
        return [output for batch in job.static_batches() for output in self._run(batch, job)]

    def _run(self, batch: list[Request], job: Job) -> list[list[int]]:
        width = max(len(request.prompt) for request in batch)
        ids = torch.zeros(len(batch), width, dtype=torch.long)
        mask = torch.zeros_like(ids)
        for row, request in enumerate(batch):
            ids[row, -len(request.prompt) :] = torch.tensor(request.prompt)
            mask[row, -len(request.prompt) :] = 1
        torch.manual_seed(batch[0].seed)
        with torch.inference_mode():
            rows = self._model.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=max(request.max_tokens for request in batch),
                do_sample=True,
                temperature=job.temperature,
                top_k=job.top_k,
                top_p=job.top_p,
            ).tolist()
        return [row[width:][: request.max_tokens] for row, request in zip(rows, batch, strict=True)]


def load(folder: Path, options: list[str]) -> TransformersPeer:
    parser = argparse.ArgumentParser(prog="transformers")
    parser.add_argument("--threads", type=int, required=True)
    torch.set_num_threads(parser.parse_args(options).threads)
    return TransformersPeer(folder)
