"""The mix of requests that every locust file sends."""

import contextlib
import logging
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

from locust import User, between, task

import thresholds
from pipit_client import Client, Column, Completion, GenerateOptions, Model, PipitError

logging.getLogger("httpx2").setLevel(logging.WARNING)  # or each request gets a line

_PICTURE = (Path(__file__).parents[2] / "docs/samples/cat.jpg").read_bytes()
_SENTENCES = (
    "The meadow pipit nests on open ground and sings as it falls through the air.",
    "Our train left an hour late, so we missed the last ferry to the island.",
    "To make the dough, mix flour, water and salt, and leave it overnight.",
    "The committee will publish its report on the flooding in March.",
    "A hash table finds an entry in constant time, if its keys are well spread.",
    "She opened the letter on the stairs and read it twice.",
    "Prices rose faster than wages for the third quarter in a row.",
    "The second half began with a header that struck the post.",
)
# Most prompts and replies are short, and a few are long.
_PROMPT_SENTENCES = (1, 1, 1, 2, 2, 4, 12)
_MAX_TOKENS = (8, 16, 16, 32, 32, 64)
_TEXTS = (1, 1, 1, 4, 16)


class PipitUser(User):
    """Of twelve requests, six generate, two tokenize, two classify and two go to an encoder."""

    abstract = True
    wait_time = between(0.1, 1)
    transport: str  # as the report names it
    streams: bool

    def url(self) -> str:
        return self.host or "http://127.0.0.1:8000"

    def on_start(self) -> None:
        # No retries: they would hide the refusals that a load test is there to find.
        key = os.environ.get("PIPIT_API_KEY", "").partition(",")[0].strip()
        self._client = Client(self.url(), api_key=key, retries=0)
        models = self._client.models()
        self._decoders = [model for model in models if model.kind == "decoder"]
        thresholds.language_models.update(model.name for model in self._decoders)
        self._classifiers = [model for model in models if model.columns or model.image_shape]
        self._encoders = [m for m in models if m.context_length and m.kind != "decoder"]

    def on_stop(self) -> None:
        self._client.close()

    @task(6)
    def generate(self) -> None:
        if not self._decoders:
            return
        with self._reported("generate") as reported:
            reply, first_token_ms = self._generate(random.choice(self._decoders))
            reported["response_length"] = reply.usage.completion_tokens
            self._note(thresholds.FIRST_TOKEN, first_token_ms)
            self._note("tokens/s of one reply", 1000 * len(reply.token_ids) / reply.timing.total_ms)

    @task(2)
    def tokenize(self) -> None:
        if self._decoders:
            with self._reported("tokenize"):
                self._client.tokenize(_prompt(), model=random.choice(self._decoders).name)

    @task(2)
    def classify(self) -> None:
        if not self._classifiers:
            return
        model = random.choice(self._classifiers)
        row = {column.name: _cell(column) for column in model.column_details}
        with self._reported("classify a row" if row else "classify a picture"):
            self._client.classify(row or _PICTURE, model=model.name)

    @task(2)
    def encode(self) -> None:
        if not self._encoders:
            return
        model = random.choice(self._encoders)
        texts = [_prompt() for _ in range(random.choice(_TEXTS))]
        if model.kind == "embedding":
            with self._reported("embed"):
                self._client.embed(texts, model=model.name, truncate=True)
        elif model.kind == "reranker":
            with self._reported("rerank"):
                self._client.rerank(
                    random.choice(_SENTENCES), texts, model=model.name, truncate=True
                )
        else:
            with self._reported("classify texts"):
                self._client.classify_texts(texts, model=model.name, truncate=True)

    def _generate(self, model: Model) -> tuple[Completion, float]:
        # A short context is no failure of the server's, so every request is made to fit.
        max_tokens = min(random.choice(_MAX_TOKENS), (model.context_length or 2) // 2)
        prompt, options = _prompt(), GenerateOptions(max_tokens=max_tokens, truncate=True)
        if not self.streams:  # only the server sees the first token then
            reply = self._client.generate(prompt, model=model.name, **options)
            return reply, reply.timing.first_token_ms
        start = time.perf_counter()
        with self._client.stream(prompt, model=model.name, **options) as stream:
            next(stream)
            first_token_ms = 1000 * (time.perf_counter() - start)
            return stream.result(), first_token_ms

    @contextlib.contextmanager
    def _reported(self, name: str) -> Iterator[dict[str, object]]:
        """Times a request to its last byte. The client raises an error inside a stream too."""
        outcome: dict[str, object] = {"response_length": 0, "exception": None}
        start = time.perf_counter()
        try:
            yield outcome
        except PipitError as error:
            outcome["exception"] = error
        elapsed_ms = 1000 * (time.perf_counter() - start)
        self.environment.events.request.fire(
            request_type=self.transport, name=name, response_time=elapsed_ms, **outcome
        )

    def _note(self, name: str, value: float) -> None:
        """A row of its own, which the totals leave out, since it is not a request."""
        self.environment.stats.get(name, self.transport).log(value, 0)


def _cell(column: Column) -> str | float:
    if column.least is not None and column.most is not None:
        return random.uniform(column.least, column.most)
    return random.choice(column.categories or [column.example])


def _prompt() -> str:
    return " ".join(random.choices(_SENTENCES, k=random.choice(_PROMPT_SENTENCES)))
