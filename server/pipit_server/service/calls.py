"""One call from a client, from its arrival to its last byte."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from pipit_server.metrics import Metrics
from pipit_server.service.errors import Internal, ServiceError

logger = logging.getLogger(__name__)


@dataclass
class Call:
    transport: str
    endpoint: str
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrived: float = field(default_factory=time.monotonic)
    model: str = ""  # set only once it is known to be one of ours
    # Whatever the call still holds when it ends, in whichever way, is given back through this.
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class Calls:
    """Counts each call exactly once, and knows when none is open."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._open = 0
        self.none_open = asyncio.Event()
        self.none_open.set()

    @contextlib.contextmanager
    def track(self, transport: str, endpoint: str) -> Iterator[Call]:
        """Only a ServiceError or a cancellation comes out of this."""
        call, outcome = Call(transport, endpoint), "cancelled"
        self._open += 1
        self.none_open.clear()
        try:
            with call.cleanup:
                yield call
            outcome = "ok"
        except ServiceError as error:
            outcome = error.type
            raise
        except Exception as error:
            outcome = Internal.type
            logger.exception("Call %s to %s failed", call.id, endpoint)
            raise Internal(f"the server failed; its log has the cause, under {call.id}") from error
        finally:
            labels = (call.model, transport, call.endpoint)
            self._metrics.requests.labels(*labels, outcome).inc()
            self._metrics.duration.labels(*labels).observe(time.monotonic() - call.arrived)
            self._open -= 1
            if not self._open:
                self.none_open.set()
