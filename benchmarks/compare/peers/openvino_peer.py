"""OpenVINO GenAI with continuous batching and its prefix cache."""

import argparse
from collections import deque
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

from benchmarks.compare.peers.job import Job, Request


class OpenVinoPeer:
    version = f"OpenVINO GenAI {genai.__version__}"

    def __init__(self, folder: Path, settings: argparse.Namespace) -> None:
        scheduling = genai.SchedulerConfig()
        scheduling.enable_prefix_caching = True
        scheduling.max_num_batched_tokens = settings.batch_tokens
        scheduling.cache_size = settings.cache_gb
        properties = {"INFERENCE_NUM_THREADS": str(settings.threads), **dict(settings.property)}
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)
        self._requests_added = 0

    def generate(self, job: Job) -> list[list[int]]:
        """Like the HTTP clients, starts the next request whenever one ends."""
        waiting = deque(job.requests)
        handles: list[GenerationHandle] = []
        running: list[GenerationHandle] = []
        while waiting or running:
            while waiting and len(running) < job.clients:
                handles.append(self._add(waiting.popleft(), job))
                running.append(handles[-1])
            self._pipeline.step()
            running = [one for one in running if one.get_status() == genai.GenerationStatus.RUNNING]
        return [handle.read_all()[0].generated_ids for handle in handles]

    def _add(self, request: Request, job: Job) -> GenerationHandle:
        config = genai.GenerationConfig(
            max_new_tokens=request.max_tokens,
            ignore_eos=True,
            do_sample=True,
            temperature=job.temperature,
            top_k=job.top_k,
            top_p=job.top_p,
            rng_seed=request.seed,
        )
        self._requests_added += 1
        ids = openvino.Tensor(np.array([request.prompt], dtype=np.int64))
        return self._pipeline.add_request(self._requests_added, ids, config)


def load(folder: Path, options: list[str]) -> OpenVinoPeer:
    parser = argparse.ArgumentParser(prog="openvino")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--batch-tokens", type=int, default=256)
    parser.add_argument("--cache-gb", type=int, default=0, help="0 grows the cache on demand")
    parser.add_argument("--property", nargs=2, action="append", default=[])
    return OpenVinoPeer(folder, parser.parse_args(options))
