"""Builds the application that a Serve config names in `import_path`."""

from typing import Any

import ray
from ray import serve

from pipit_server.ray_serve.options import ongoing_requests, replica_flags, replica_resources
from pipit_server.ray_serve.replica import Replica


def build(args: dict[str, Any]) -> serve.Application:
    """`args` holds `models` and any flags of `pipit serve`."""
    models, flags = replica_flags(args)
    resources = replica_resources(flags, cluster_has_gpus="GPU" in ray.cluster_resources())
    deployment = serve.deployment(
        name="Pipit",
        ray_actor_options=resources,
        max_ongoing_requests=ongoing_requests(flags, resources),
    )
    return deployment(serve.ingress()(Replica)).bind(models, flags)
