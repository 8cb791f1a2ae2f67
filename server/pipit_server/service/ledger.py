"""Who may take how much of the device's memory.

On the CPU a KV pool looks free until it is written, so only these books show what is taken.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from pipit_model.checkpoint.summaries import format_bytes
from pipit_server.config.settings import Settings
from pipit_server.engine.drafting.earlier_replies import MOST_TABLES, TABLE_BYTES
from pipit_server.engine.limits import PoolTooLargeError
from pipit_server.service.served_model import AnyModel
from pipit_server.supervisor.supervisor import LoadError
from pipit_server.worker.messages import Load, Measured

# By default, this and a tenth of the free memory are left for the front end and the running step.
_MARGIN_BYTES = 192 << 20


class DoesNotFit(LoadError):
    """Even if all the models on demand were unloaded."""


class Claim(NamedTuple):
    """The most that one model can take."""

    engine: Hashable  # a base and its adapters have the same one, whose bytes count once
    engine_bytes: int
    own_bytes: int
    stays: bool  # it is never unloaded to make room


class Ledger:
    def __init__(self, settings: Settings, measured: Measured) -> None:
        self.device, self.capacity = measured.device, measured.free_bytes
        if settings.memory_gib:
            self.capacity = int(settings.memory_gib * 2**30)
        elif self.device == "cpu" or settings.on_demand:
            self.capacity = max(self.capacity - self.capacity // 10 - _MARGIN_BYTES, 0)
        self.claims: dict[int, Claim] = {}  # by the model's handle
        self._has_keys = bool(settings.api_key)
        # What each engine's caches were sized by, so that a reload gets the same context.
        self._rooms: dict[Hashable, int] = {}

    @property
    def claimed(self) -> int:
        return _total(self.claims.values())

    def bytes_of(self, model: AnyModel) -> int:
        return _total([self.claims[model.handle]])

    def has_room(self, claim: Claim) -> bool:
        return _total([*self.claims.values(), claim]) <= self.capacity

    def without_caches(self, model: AnyModel, command: Load, *, stays: bool) -> Claim:
        engine = command.recipe.shared_as or model.handle
        engine_bytes, own_bytes = model.footprint(self.device)
        if model.has_kv_cache and self._has_keys:
            engine_bytes += MOST_TABLES * TABLE_BYTES
        elif model.has_kv_cache:
            own_bytes += 2 * TABLE_BYTES  # for the admin's key, and for no key
        return self._checked(model, Claim(engine, engine_bytes, own_bytes, stays))

    def plan(self, model: AnyModel, command: Load, *, stays: bool) -> tuple[Load, Claim]:
        """Sizes the model's caches by the models that stay, and never by those that come and go."""
        claim = self.without_caches(model, command, stays=stays)
        if not model.has_kv_cache:
            return command, claim
        staying = self._staying(model)
        room = self.capacity - _total([*staying, claim])
        if not (stays or model.settings.kv_cache_tokens):  # so that others fit beside it
            room = min(room, (self.capacity - _total(staying)) // 2)
        room = self._rooms.get(claim.engine, room)
        try:
            recipe, cache_bytes = model.fit_caches(command.recipe, self.device, room)
        except PoolTooLargeError as error:
            raise DoesNotFit(f"cannot load {model.name}: {error}") from None
        claim = self._checked(model, claim._replace(engine_bytes=claim.engine_bytes + cache_bytes))
        self._rooms[claim.engine] = room
        return command._replace(recipe=recipe), claim

    def release(self, model: AnyModel) -> None:
        claim = self.claims.pop(model.handle)
        if claim.stays and all(claim.engine != other.engine for other in self.claims.values()):
            self._rooms.pop(claim.engine, None)

    def _staying(self, but: AnyModel) -> list[Claim]:
        return [c for handle, c in self.claims.items() if c.stays and handle != but.handle]

    def _checked(self, model: AnyModel, claim: Claim) -> Claim:
        staying = self._staying(model)
        if (total := _total([*staying, claim])) <= self.capacity:
            return claim
        taken = _total(staying)
        others = f", of which the models that stay take {format_bytes(taken)}" if taken else ""
        raise DoesNotFit(
            f"cannot load {model.name}: it needs {format_bytes(total - taken)}, but all models "
            f"may take {format_bytes(self.capacity)}{others}: see --memory-gib and --dtype"
        )


def _total(claims: Iterable[Claim]) -> int:
    engines: dict[Hashable, int] = {}
    own_bytes = 0
    for claim in claims:
        engines[claim.engine] = max(claim.engine_bytes, engines.get(claim.engine, 0))
        own_bytes += claim.own_bytes
    return sum(engines.values()) + own_bytes
