"""CTranslate2's generator, in static batches that each request leaves when it is done."""

import argparse
import json
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path

import ctranslate2

from benchmarks.compare.peers.job import Job, Request


class CTranslate2Peer:
    version = f"CTranslate2 {ctranslate2.__version__}"

    def __init__(self, folder: Path, settings: argparse.Namespace) -> None:
        self._replicas = settings.replicas
        self._generator = ctranslate2.Generator(
            str(folder),
            inter_threads=settings.replicas,
            intra_threads=max(1, settings.threads // settings.replicas),
        )
        self._pieces = json.loads((folder / "vocabulary.json").read_text(encoding="utf-8"))

    def generate(self, job: Job) -> list[list[int]]:
        # It has no prefix cache, but keeps the state of a prefix that the caller points out.
        shared = _shared_prefix(job.requests) if len(job.requests) > 1 else []
        outputs: list[list[int]] = []
        for batch in job.static_batches():
            # Only the shortest prompt's length is computed at once, so like goes with like.
            order = sorted(range(len(batch)), key=lambda row: len(batch[row].prompt))
            size = -(-len(batch) // self._replicas)
            groups = [order[start : start + size] for start in range(0, len(batch), size)]
            waits = [self._start([batch[row] for row in rows], shared, job) for rows in groups]
            by_row = dict(zip(order, (ids for wait in waits for ids in wait()), strict=True))
            outputs += [by_row[row] for row in range(len(batch))]
        return outputs

    def _start(
        self, batch: list[Request], shared: list[int], job: Job
    ) -> Callable[[], list[list[int]]]:
        """Returns a function that waits for the outputs."""
        outputs: list[list[int]] = [[] for _ in batch]

        def is_done(step: ctranslate2.GenerationStepResult) -> bool:
            outputs[step.batch_id].append(step.token_id)
            return len(outputs[step.batch_id]) == batch[step.batch_id].max_tokens

        shortest = min(len(request.prompt) for request in batch)
        results = self._generator.generate_batch(
            [self._spell(request.prompt[len(shared) :]) for request in batch],
            static_prompt=self._spell(shared) or None,
            include_prompt_in_result=False,
            max_length=max(len(one.prompt) - shortest + one.max_tokens for one in batch),
            end_token=[],
            sampling_temperature=job.temperature,
            sampling_topk=job.top_k,
            sampling_topp=job.top_p,
            callback=is_done,
            asynchronous=True,
        )

        def wait() -> list[list[int]]:
            for result in results:
                result.result()
            return outputs

        return wait

    def _spell(self, ids: list[int]) -> list[str]:
        return [self._pieces[token_id] for token_id in ids]


def _shared_prefix(requests: list[Request]) -> list[int]:
    columns = zip(*(request.prompt[:-1] for request in requests), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def load(folder: Path, options: list[str]) -> CTranslate2Peer:
    parser = argparse.ArgumentParser(prog="ctranslate2")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--replicas", type=int, default=1, help="they share threads and batches")
    return CTranslate2Peer(folder, parser.parse_args(options))
