"""One decoder's engine for all the models that have its weights: itself and its adapters."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from pipit_model.decoders.decoder import Decoder
from pipit_server.engine import host
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import DecoderRecipe, Request, StepReport
from pipit_server.engine.grammars.constrained import ConstrainedEngine
from pipit_server.engine.grammars.processes import GrammarLauncher


class SharedEngine:
    def __init__(self, engine: Engine, decoder: Decoder[Any], wake: Callable[[], None]) -> None:
        self._plain, self._decoder = engine, decoder
        self._launchers: dict[int, GrammarLauncher] = {}  # by model
        self._by_vocabulary = WeakValueDictionary[tuple[bytes, frozenset[int]], GrammarLauncher]()
        self._engine = ConstrainedEngine(engine, self._launchers, wake)
        self._models: dict[int, int] = {}  # by request
        self._were_running: set[int] = set()

    def join(self, model: int, recipe: DecoderRecipe) -> None:
        if pairs := recipe.checkpoint.pairs:
            self._decoder.add_adapter(model, pairs)
            host.return_freed_memory()
        key = hashlib.sha256(recipe.pickled_tokenizer).digest(), recipe.eos_token_ids
        fresh = GrammarLauncher(recipe.pickled_tokenizer, recipe.eos_token_ids)
        self._launchers[model] = self._by_vocabulary.setdefault(key, fresh)

    def leave(self, model: int) -> None:
        self._launchers.pop(model, None)
        self._decoder.remove_adapter(model)

    @property
    def has_work(self) -> bool:
        return self._engine.has_work

    def add(self, request: Request) -> None:
        self._engine.add(request)
        self._models[request.id] = request.model

    def abort(self, request_id: int) -> None:
        self._engine.abort(request_id)
        self._models.pop(request_id, None)

    def step(self) -> dict[int, StepReport]:
        """By model, for those that have news. The batch and the cache are reported as wholes."""
        whole, models = self._engine.step(), self._models
        running = Counter(sequence.request.model for sequence in self._plain.scheduler.running)
        news = defaultdict[int, tuple[list[Any], list[Any], list[int]]](lambda: ([], [], []))
        for started in whole.started:
            news[models[started.request_id]][0].append(started)
        for request_id in whole.preempted:
            news[models[request_id]][2].append(request_id)
        for update in whole.updates:
            news[models[update.request_id]][1].append(update)
        for update in whole.updates:
            if update.finish:
                models.pop(update.request_id, None)
        reports = {}
        for model in {*news, *running, *self._were_running}:
            begun, updates, preempted = news[model]
            batch_size = whole.batch_size if running[model] or updates else 0
            kv_usage = whole.kv_usage if running[model] else 0
            reports[model] = StepReport(
                begun, updates, batch_size, preempted, running[model], kv_usage
            )
        self._were_running = set(running)
        return reports
