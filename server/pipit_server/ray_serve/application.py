"""Builds the application that a Serve config names in `import_path`."""

from typing import Any

import ray
from ray import serve

from pipit_server.ray_serve.options import deployment_options, replica_flags
from pipit_server.ray_serve.replica import Replica


def build(args: dict[str, Any]) -> serve.Application:
    """`args` holds `models` and any flags of `pipit serve`."""
    models, flags = replica_flags(args)
    options = deployment_options(flags, cluster_has_gpus="GPU" in ray.cluster_resources())
    return serve.deployment(name="Pipit", **options)(serve.ingress()(Replica)).bind(models, flags)
