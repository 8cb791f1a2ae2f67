"""The parts that every transport shares, and whether the server is taking requests."""

import asyncio
import contextlib
from importlib.metadata import version
from typing import Any

from pipit_server.config.settings import Settings
from pipit_server.engine.host import default_threads
from pipit_server.errors import Unavailable
from pipit_server.metrics import Metrics
from pipit_server.service.admission.access import Access
from pipit_server.service.admission.call import Call
from pipit_server.service.admission.lanes import Lanes
from pipit_server.service.admission.tracker import CallTracker, log_call
from pipit_server.service.catalogue import Catalogue
from pipit_server.supervisor.supervisor import Supervisor
from pipit_server.validation import MAX_TEXTS


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.version = settings, version("pipit-serve")
        self.metrics = metrics = Metrics(settings.target_token_seconds)
        self.access = Access(settings.api_key, settings.admin_key)
        threads = settings.threads or default_threads()
        self.tracker = CallTracker(metrics, self.access, Lanes(threads))
        if settings.log_requests:
            self.tracker.observers.append(log_call)
        self.readiness_changed = asyncio.Event()
        self.supervisor = Supervisor(settings, threads, metrics, self.readiness_changed.set)
        self.catalogue = Catalogue(settings, self.supervisor, metrics, self.readiness_changed)

    async def drain(self) -> None:
        """Take no more requests, and give those that were admitted the grace time to finish."""
        self.catalogue.why_closed = "the server is shutting down"
        self.readiness_changed.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.tracker.none_open.wait(), self.settings.grace_seconds)

    @property
    def why_not_ready(self) -> str | None:
        why = self.catalogue.why_closed or self.supervisor.why_not_ready
        can_serve = self.catalogue.models or self.settings.on_demand
        return why or (None if can_serve else "no model is loaded")

    def require_ready(self) -> None:
        if reason := self.why_not_ready:
            raise Unavailable(reason)

    def info(self, call: Call | None = None) -> dict[str, Any]:
        listings = self.catalogue.listings(call)
        described = [listing.describe() for listing in listings]
        on_kernels = [facts for facts in described if "kernels" in facts]
        return {
            "version": self.version,
            "device": self.catalogue.device,
            "kernels": ", ".join(sorted({facts["kernels"] for facts in on_kernels})) or None,
            "threads": self.supervisor.threads,
            "deterministic": bool(on_kernels)
            and all(facts["deterministic"] for facts in on_kernels),
            "max_client_batch_size": MAX_TEXTS,  # TEI's name
            "models": described,
        }
