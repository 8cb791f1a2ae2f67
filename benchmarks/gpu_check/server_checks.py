"""A whole `pipit serve`, through its sockets. A lane starts one for each model, and keeps it."""

import contextlib
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import tokenizers

from benchmarks.gpu_check.engine_checks import require_own_kernels
from benchmarks.gpu_check.subjects import Subject
from pipit_model.kernels.sampling import SamplingParams
from pipit_proto.v1 import inference_pb2 as pb
from pipit_server.engine.decoder.messages import Request
from tests.support.engines import open_engine, run
from tests.support.servers import TRANSPORTS, Server, as_dict, serving, wait_until

_CHECKOUT = Path(__file__).parents[2]
_MOST_STREAMS = 256
_NEW_TOKENS = 24
_TEXTS = ("Hello, my name is", "Grüß Gott, wie geht's?", "こんにちは", "Привет, мир! 🐦")
_running = contextlib.ExitStack()  # the servers end with their lane


@cache
def _server_of(subject: Subject) -> Server:
    """GPT-2's also has an encoder and a classifier."""
    tempfile.tempdir = str(root := subject.folder.parent)  # where a killed lane leaves nothing
    others = [subject.encoder_folder, "digits"] if subject.family == "gpt2" else []
    context = min(1024, subject.long_prompt * 2 + 48)
    flags = (
        *("--device", subject.device, "--dtype", subject.dtype, "--max-running", _MOST_STREAMS),
        *("--context-length", context, "--kv-cache-tokens", _MOST_STREAMS * context // 2),
        *(() if subject.on_gpu else ("--threads", 1)),
    )
    environment = {"PIPIT_CACHE_DIR": str(root / "cache")}
    server: Server = _running.enter_context(
        serving(subject.folder, *others, *flags, environment=environment)
    )
    info = server.http.get("/info").json()
    assert info["device"] == subject.device, server.log
    require_own_kernels(info["models"][0]["kernels"], subject.device)
    return server


def on_server(function: str, subject: Subject, *arguments: Any) -> Any:
    """Runs a job on the model's server, whose log then explains a failure."""
    server = _server_of(subject)
    try:
        return resolve_name(f"{__package__}{function}")(server, subject, *arguments)
    except Exception as error:
        error.add_note(f"The server's log ends:\n{server.log[-3000:]}")
        raise


def _on_every_transport(server: Server, **fields: Any) -> list[tuple[str, dict[str, Any]]]:
    """Each text's reply by each transport, all asked for at once."""
    asked = [(text, transport) for text in _TEXTS for transport in TRANSPORTS]
    fields |= {"max_tokens": _NEW_TOKENS, "ignore_eos": True}
    with ThreadPoolExecutor(len(asked)) as pool:
        replies = pool.map(lambda x: server.generate(x[1], prompt=x[0], **fields), asked)
        return [(text, reply) for (text, _), reply in zip(asked, replies, strict=True)]


def replies_equal_the_engines(server: Server, subject: Subject) -> str:
    tokenizer = tokenizers.Tokenizer.from_file(str(subject.folder / "tokenizer.json"))
    sizes = {"max_running": 4, "context_length": 64, "kv_cache_tokens": 256}
    engine = open_engine(subject.folder, device=subject.device, dtype=subject.dtype, **sizes)
    greedy = SamplingParams(temperature=0, logprobs=0)
    prompts = [tokenizer.encode(text).ids for text in _TEXTS]
    outputs = run(engine, *(Request(n, ids, _NEW_TOKENS, greedy) for n, ids in enumerate(prompts)))
    for text, reply in _on_every_transport(server, temperature=0, logprobs=0):
        expected = outputs[_TEXTS.index(text)]
        assert reply["token_ids"] == expected.token_ids, f"the tokens after {text!r} differ"
        assert reply["text"] == tokenizer.decode(expected.token_ids), "the text differs"
        logprobs = np.array([entry["logprob"] for entry in reply["logprobs"]], np.float32)
        assert logprobs.tolist() == [entry.chosen for entry in expected.logprobs], "logprobs differ"
    sampled = {(text, reply["text"]) for text, reply in _on_every_transport(server, seed=7)}
    assert len(sampled) == len(_TEXTS), "a seeded reply depends on its transport"
    return f"{', '.join(TRANSPORTS)}, bit for bit"


def the_other_calls(server: Server, subject: Subject) -> str:
    body = {"prompt": _TEXTS[1], "max_tokens": 8, "temperature": 0}
    ids = server.post("/tokenize", {"prompt": _TEXTS[1]})["tokens"]
    assert server.post("/detokenize", {"tokens": ids})["text"] == _TEXTS[1]
    completion = server.post("/v1/completions", body)["choices"][0]["text"]
    assert completion == server.generate(**body)["text"], "OpenAI's dialect gives another text"
    table = (_CHECKOUT / "docs/samples/digit.csv").read_bytes()
    [digit] = server.http.post("/classify", content=table).json()["results"]
    assert digit["label"] == "3", digit
    [vector] = server.post("/embed", {"inputs": _TEXTS[0]})
    [embedding] = server.stub.Embed(pb.EmbedRequest(texts=_TEXTS[:1])).embeddings
    assert np.array_equal(np.float32(vector), embedding.values), "gRPC gives another vector"
    return "tokens, a completion, a digit and a vector"


def metrics_add_up(server: Server, subject: Subject) -> str:

    def read() -> dict[str, float]:
        server.wait_until_idle()
        return {name: server.metric(name, model=subject.folder.name) for name in expected}

    requests = len(_TEXTS) * len(TRANSPORTS)
    expected = {
        "requests_total": requests,
        "request_duration_seconds_count": requests,
        "time_to_first_token_seconds_count": requests,
        "inter_token_seconds_count": requests * (_NEW_TOKENS - 1),
        "generated_tokens_total": requests * _NEW_TOKENS,
        "prompt_tokens_total": len(TRANSPORTS) * len("".join(_TEXTS).encode()),
    }
    before = read()
    _on_every_transport(server, temperature=1)
    counted = {name: value - before[name] for name, value in read().items()}
    assert counted == expected, f"{counted} should be {expected}"
    return f"{requests} requests"


def a_worker_killed_in_mid_stream(server: Server, subject: Subject) -> str:
    """Streams on both transports must go on to the tokens that they get without the crash."""
    tokens = 400 if subject.on_gpu else 100
    prompts = [f"Number {n}" for n in range(_MOST_STREAMS // 4)]
    fields: dict[str, Any] = {"max_tokens": tokens, "seed": 7, "ignore_eos": True}
    whole = server.post("/generate", fields | {"prompts": prompts})["results"]
    expected = [reply["token_ids"] for reply in whole]
    worker = server.worker
    both_have_begun = threading.Barrier(2, worker.kill, timeout=60)

    def follow(deltas: Iterable[dict[str, Any]]) -> list[list[int]]:
        replies = defaultdict[int, list[int]](list)
        for delta in deltas:
            if not replies:
                both_have_begun.wait()
            replies[delta["index"]] += delta["token_ids"]
        assert server.metric("engine_restarts_total") == 1, "it ended before the worker did"
        return [replies[index] for index in sorted(replies)]

    worker.suspend()  # so that all the replies begin together
    rest = server.events("/generate", fields | {"prompts": prompts, "stream": True})
    calls = [
        server.stub.GenerateStream(pb.GenerateStreamRequest(prompt=x, **fields)) for x in prompts
    ]
    rpc = (as_dict(delta) | {"index": at} for at, call in enumerate(calls) for delta in call)
    with ThreadPoolExecutor(2) as pool:
        followed = pool.map(follow, [rest, rpc])
        wait_until(lambda: server.metric("requests_waiting") == 2 * len(prompts))
        worker.resume()
        streamed = list(followed)
    assert streamed == [expected, expected], "the crash changed a reply"
    return f"{2 * len(prompts)} replies went on, bit for bit"


def locust(server: Server, subject: Subject) -> str:
    """Its exit status is the verdict of clients/load/thresholds.py."""
    if not find_spec("locust"):  # importing it would patch this process for gevent
        raise ModuleNotFoundError(name="locust")
    users, seconds = (30, 15) if subject.on_gpu else (6, 4)
    files = ",".join(map(str, sorted(_CHECKOUT.glob("clients/load/locust_*.py"))))
    command = [
        *(sys.executable, "-m", "locust", "--headless", "--only-summary", "--locustfile", files),
        *("--users", str(users), "--spawn-rate", str(users), "--run-time", str(seconds)),
        *("--host", server.url, "--grpc-url", f"grpc://{server.grpc_address}"),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return next(line for line in result.stderr.splitlines() if line.startswith("Generated"))
