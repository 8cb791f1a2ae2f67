"""Copies a replica's metrics into Ray's, since a scrape through the proxy reaches any one replica.

Ray exports `pipit_NAME` as `ray_pipit_NAME`, with the labels `application`, `deployment` and
`replica`. Counters and buckets keep their running totals, so the same queries work on them.
"""

import asyncio

from prometheus_client import CollectorRegistry
from ray.serve.metrics import Gauge

_PERIOD_SECONDS = 2


async def mirror_metrics(registry: CollectorRegistry) -> None:
    gauges: dict[str, Gauge] = {}
    while True:
        for family in registry.collect():
            for name, labels, value, *_ in family.samples:
                if not name.startswith("pipit_") or name.endswith("_created"):
                    continue
                if name not in gauges:
                    gauges[name] = Gauge(name, family.documentation, tuple(labels))
                gauges[name].set(value, dict(labels))
        await asyncio.sleep(_PERIOD_SECONDS)
