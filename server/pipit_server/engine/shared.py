"""One decoder's engine for all the models that have its weights: itself and its adapters."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from pipit_model.decoders.decoder import Decoder
from pipit_model.system import return_freed_memory
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import DecoderRecipe, StepReport
from pipit_server.engine.grammars.constrained import ConstrainedEngine
from pipit_server.engine.grammars.processes import GrammarLauncher


class SharedEngine:
    def __init__(self, engine: Engine, decoder: Decoder[Any], wake: Callable[[], None]) -> None:
        self._plain, self._decoder = engine, decoder
        self._launchers: dict[int, GrammarLauncher] = {}  # by model
        self._by_vocabulary = WeakValueDictionary[tuple[bytes, frozenset[int]], GrammarLauncher]()
        self._engine = ConstrainedEngine(engine, self._launchers, wake)
        self.add, self.abort = self._engine.add, self._engine.abort
        self._were_running: set[int] = set()

    def join(self, model: int, recipe: DecoderRecipe) -> None:
        if pairs := recipe.checkpoint.pairs:
            self._decoder.add_adapter(model, pairs)
            return_freed_memory()
        key = recipe.pickled_tokenizer, recipe.eos_token_ids
        launcher = GrammarLauncher(*key, recipe.options.hang_seconds)
        self._launchers[model] = self._by_vocabulary.setdefault(key, launcher)

    def leave(self, model: int) -> None:
        self._launchers.pop(model, None)
        self._decoder.remove_adapter(model)
        if self._plain.drafter:
            self._plain.drafter.forget(model)

    @property
    def has_work(self) -> bool:
        return self._engine.has_work

    def step(self) -> dict[int, StepReport]:
        """A report for each model that has news. The batch and the KV cache belong to them all."""
        whole = self._engine.step()
        running = Counter(sequence.request.model for sequence in self._plain.scheduler.running)
        updated = {update.model for update in whole.updates}
        models = {*updated, *whole.preempted, *running, *self._were_running}
        self._were_running = set(running)
        return {
            model: StepReport(
                [started for started in whole.started if started.model == model],
                [update for update in whole.updates if update.model == model],
                batch_size=whole.batch_size if running[model] or model in updated else 0,
                preempted=[model] * whole.preempted.count(model),
                running=running[model],
                kv_usage=whole.kv_usage if running[model] else 0,
            )
            for model in models
        }
