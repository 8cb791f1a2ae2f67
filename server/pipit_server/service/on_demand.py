"""Loads a model at its first request, and unloads it when it is idle or its room is needed."""

import asyncio
import contextlib
import gc
import logging
import math
import time
from collections.abc import Callable, Iterator

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.offline import cache_stamp, cached_repos, without_downloads
from pipit_model.system import return_freed_memory
from pipit_server.config.settings import ModelSettings, Settings
from pipit_server.engine.limits import DEFAULTS
from pipit_server.errors import ServiceError, TooLarge, Unavailable
from pipit_server.kinds import Kind
from pipit_server.logs import trace_without_message
from pipit_server.metrics import Metrics
from pipit_server.service.admission.call import Call
from pipit_server.service.admission.queue import ModelQueue
from pipit_server.service.ledger import Claim, DoesNotFit
from pipit_server.service.listing import Listing, list_downloaded
from pipit_server.service.loader import Loader, in_background
from pipit_server.service.served_model import AnyModel
from pipit_server.supervisor.supervisor import LoadError, WorkerLost
from pipit_server.worker.messages import Load

logger = logging.getLogger(__name__)

# While another model waits for its room, one in use keeps it for a turn of so many times its own
# load, so that loading takes a small share of the time. It forfeits the rest by pausing for one.
_LOADS_PER_TURN = 4
_SHORTEST_LOAD_SECONDS = 0.3  # or a client's time between two requests would count as a pause
_LONGEST_LOAD_SECONDS = 5  # only the first takes longer, since it packs the weights
_NOTICE_SECONDS = 1  # for a model's open calls to end, before another is told to leave as well
_POLL_SECONDS = 0.01
_RETRY_SECONDS = 5  # until then, a load that failed fails again at once and unloads no other model
_TRIES = 3  # of a load during which the worker dies, since the load may be the cause


class Offer:
    """A model that a request can load."""

    def __init__(self, kind: Kind, listing: Listing) -> None:
        self.kind, self.listing, self.name = kind, listing, listing.name
        places = DEFAULTS["cpu"].max_running, listing.settings.max_waiting
        self.waiters = ModelQueue(self.name, *places)  # the calls that wait for its load
        self.loading: asyncio.Task[None] | None = None
        self.failure: ServiceError | None = None
        self.retry_at = 0.0
        self.promises: tuple[object, ...] | None = None  # of its first load
        self.model: AnyModel | None = None
        self.users: set[str] = set()  # the ids of the calls that hold `model`
        self.is_leaving = False  # new calls wait for its next turn
        self.last_used = self.turn_ends = self.load_seconds = self.idle_seconds = 0.0
        self.timer: asyncio.TimerHandle | None = None

    @property
    def is_serving(self) -> bool:
        return self.model is not None and not self.is_leaving

    @property
    def is_awaited(self) -> bool:
        """It has just been loaded, and calls that waited for that have yet to wake."""
        return self.is_serving and self.waiters.quota.used > 0

    def can_leave(self, now: float) -> bool:
        return not self.users and now > min(self.turn_ends, self.last_used + self.load_seconds)


class NotLoaded(Exception):
    """Ends an attempt at a call, which is made again once this model is loaded."""

    def __init__(self, offer: Offer) -> None:
        self.offer = offer


class OnDemand:
    def __init__(self, settings: Settings, loader: Loader, metrics: Metrics) -> None:
        self.offers: dict[str, Offer] = {}  # none is ever removed, so no name passes to another
        self.deleted: set[str] = set()  # the names of the offers that have left the hub's cache
        self.turn = asyncio.Lock()  # one load at a time, in the order of asking
        self._settings, self._loader, self._metrics = settings, loader, metrics
        self._reading = asyncio.Lock()
        self._cache_stamp: object = None

    async def discover(self, is_taken: Callable[[str], bool]) -> None:
        """Offers what has been downloaded since the last time, unless its name `is_taken`."""
        if not self._settings.on_demand:
            return
        async with self._reading:
            if (stamp := await in_background(cache_stamp)) == self._cache_stamp:
                return
            # An old id without an owner, such as gpt2, must not take over another's last part.
            known = {*self.offers, *(name.partition("/")[2] for name in self.offers)}
            present = self._settings.offered(await in_background(cached_repos))
            self.deleted = self.offers.keys() - {settings.name for settings in present}
            for settings in present:
                if settings.name not in {*known, *self.offers} and not is_taken(settings.name):
                    await self._offer(settings)
            self._cache_stamp = stamp

    async def _offer(self, settings: ModelSettings) -> None:
        try:
            found = await in_background(lambda: list_downloaded(settings))
            self.offers[settings.name] = Offer(*found)
        except (CheckpointError, OSError) as error:
            if settings.name in self._settings.layers.tables:  # `pipit list` explains the others
                logger.warning("%s is not offered: %s", settings.name, error)

    def listing(self, offer: Offer) -> Listing:
        if not offer.model:
            return offer.listing
        idle = 0 if offer.users else time.monotonic() - offer.last_used
        ends = time.time() + offer.idle_seconds - idle
        return offer.listing._replace(
            model=offer.model,
            memory_bytes=self._loader.ledger.bytes_of(offer.model),
            expires_at=None if math.isinf(ends) else ends,
        )

    def hold(self, call: Call, offer: Offer) -> AnyModel:
        """The model stays loaded until the call ends."""
        if call.id not in offer.users:
            if not offer.is_serving:
                raise NotLoaded(offer)
            offer.users.add(call.id)
            call.cleanup.callback(self._release, call, offer)
        assert offer.model
        return offer.model

    async def wait_for(self, call: Call, offer: Offer) -> None:
        """Calls that wait together share one load. Room is made only while any of them waits."""
        start, places = time.monotonic(), offer.waiters.reserve(call)
        try:
            while not offer.is_serving:
                if offer.failure and time.monotonic() < offer.retry_at:
                    raise type(offer.failure)(offer.failure.message, "model")
                offer.loading = offer.loading or asyncio.create_task(self._take_turn(offer))
                async with call.within(call.timeout):
                    await asyncio.shield(offer.loading)
            self.hold(call, offer)
        finally:
            places.release()
            self._watch_idleness(offer)
            call.load_seconds += time.monotonic() - start

    async def opened(self, offer: Offer) -> AnyModel:
        """With its tokenizer and template, and without its weights unless they are loaded."""
        async with self._reading:
            with _as_refusal():
                return offer.model or (await self._open(offer))[0]

    def keep(self, offer: Offer, idle_seconds: float) -> None:
        offer.idle_seconds = idle_seconds
        self._watch_idleness(offer)

    async def make_room(self, claim: Claim, is_wanted: Callable[[], bool] = lambda: True) -> bool:
        """Hold `turn`. Idle models go first, and then busy ones once their turns are over."""
        next_notice = 0.0
        try:
            while is_wanted() and not self._loader.ledger.has_room(claim):
                now = time.monotonic()
                loaded = [x for x in self.offers.values() if x.model and not x.is_awaited]
                if idle := [offer for offer in loaded if offer.can_leave(now)]:
                    self._unload(min(idle, key=lambda offer: offer.last_used))
                    continue
                due = [x for x in loaded if x.is_serving and now > x.turn_ends]
                if due and now > next_notice:
                    min(due, key=lambda offer: offer.turn_ends).is_leaving = True
                    next_notice = now + _NOTICE_SECONDS
                await asyncio.sleep(_POLL_SECONDS)
            return self._loader.ledger.has_room(claim)
        finally:
            for offer in self.offers.values():
                offer.is_leaving = False

    async def _take_turn(self, offer: Offer) -> None:
        try:
            async with self.turn:
                with _as_refusal():
                    if offer.waiters.quota.used and not offer.model:
                        await self._load(offer)
        except ServiceError as error:
            logger.error("%s", error.message)
            self._metrics.failed_loads.labels(offer.name).inc()
            offer.failure = type(error)(error.message)  # whose traceback would keep the model
            offer.retry_at = time.monotonic() + _RETRY_SECONDS
        finally:
            offer.loading = None

    async def _open(self, offer: Offer) -> tuple[AnyModel, Load]:
        """Once a model has answered, it is always opened from the same files."""
        settings = offer.listing.settings
        if offer.promises is None:
            offer.kind, offer.listing = await in_background(lambda: list_downloaded(settings))
        with without_downloads():
            model, command = await self._loader.open(
                settings, (offer.kind, offer.listing.checkpoint)
            )
        if model.version != offer.listing.version:
            raise LoadError(f"{offer.name}'s files have changed: restart the server to serve them")
        return model, command

    async def _load(self, offer: Offer) -> None:
        start = time.monotonic()
        model, command = await self._open(offer)
        seconds = time.monotonic() - start
        command, claim = self._loader.ledger.plan(model, command, stays=False)
        if not await self.make_room(claim, lambda: offer.waiters.quota.used > 0):
            return
        for tries_left in reversed(range(_TRIES)):
            start = time.monotonic()
            try:
                await self._loader.load(model, command, claim)
                break
            except WorkerLost:
                if not tries_left:
                    raise
        offer.promises = offer.promises or model.facts.promises
        if model.facts.promises != offer.promises:
            self._loader.unload(model)
            raise LoadError(f"{offer.name} no longer gets the kernels and context that it had")
        offer.model, offer.last_used = model, time.monotonic()
        seconds += offer.last_used - start
        offer.load_seconds = min(max(seconds, _SHORTEST_LOAD_SECONDS), _LONGEST_LOAD_SECONDS)
        offer.turn_ends = offer.last_used + _LOADS_PER_TURN * offer.load_seconds
        self.keep(offer, self._settings.idle_seconds)
        logger.info("Loaded %s in %.1f s, version %s", offer.name, seconds, model.version)

    def _release(self, call: Call, offer: Offer) -> None:
        offer.users.remove(call.id)
        offer.last_used = time.monotonic()
        self._watch_idleness(offer)

    def _watch_idleness(self, offer: Offer) -> None:
        """Unloads the model if its idle time is over, or else looks again when it would be."""
        if offer.timer:
            offer.timer.cancel()
        if not offer.model or offer.users or offer.is_awaited:
            return
        if (left := offer.last_used + offer.idle_seconds - time.monotonic()) <= 0:
            self._unload(offer)
        elif left < math.inf:
            offer.timer = asyncio.get_running_loop().call_later(left, self._watch_idleness, offer)

    def _unload(self, offer: Offer) -> None:
        assert offer.model
        self._loader.unload(offer.model)
        offer.model, offer.is_leaving = None, False
        logger.info("Unloaded %s", offer.name)
        asyncio.get_running_loop().call_later(_POLL_SECONDS, _free_tokenizers)  # once it is let go


def _free_tokenizers() -> None:
    gc.collect()
    return_freed_memory()


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except DoesNotFit as error:
        raise TooLarge(str(error)) from None
    except (CheckpointError, OSError) as error:
        raise Unavailable(str(error)) from None
    except Exception as error:
        logger.error("Opening a model failed:\n%s", trace_without_message(error))
        raise Unavailable("the model could not be opened; the server's log has the cause") from None
