"""OpenTelemetry spans. Each is written when its call ends, so a token costs nothing more."""

import time

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pipit_server.service.admission.call import Call

_PATH = "/v1/traces"
_EXPORT_SECONDS = 3  # so that a collector that is down does not hold up the exit
_SERVER_FAULTS = ("internal", "unavailable", "deadline_exceeded")
_MOST_REPLIES = 16  # of one call, that get spans of their own


class Tracing:
    def __init__(self, endpoint: str, version: str) -> None:
        # What `create` is given beats OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES.
        defaults = {"service.name": "pipit", "service.version": version}
        resource = Resource.create({**defaults, **OTELResourceDetector().detect().attributes})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        url = endpoint.rstrip("/").removesuffix(_PATH) + _PATH
        exporter = OTLPSpanExporter(url, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("pipit")
        self._propagator = TraceContextTextMapPropagator()

    def record(self, call: Call, outcome: str) -> None:
        if call.endpoint == "probe":
            return
        now = time.time_ns()
        arrived = now - _nanoseconds(time.monotonic() - call.arrived)
        span = self._tracer.start_span(
            call.endpoint,
            self._propagator.extract(call.headers),
            trace.SpanKind.SERVER,
            {f"pipit.{name}": value for name, value in call.facts(outcome).items()},
            start_time=arrived,
        )
        if outcome in _SERVER_FAULTS:
            span.set_status(trace.StatusCode.ERROR, outcome)
        inside = trace.set_span_in_context(span)
        for reply in call.replies[:_MOST_REPLIES]:
            start = arrived
            for phase, seconds in (
                ("queue", reply.queue_seconds),
                ("prefill", reply.first_token_seconds),
                ("decode", reply.total_seconds),
            ):
                end = arrived + _nanoseconds(seconds)
                self._tracer.start_span(phase, inside, start_time=start).end(end)
                start = end
        span.end(now)

    def close(self) -> None:
        """Sends what is left."""
        self._provider.shutdown()


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
