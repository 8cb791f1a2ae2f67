"""The autoscaling policy that a Serve config names in `policy_function`."""

from typing import Any

from ray.serve.autoscaling_policy import default_autoscaling_policy
from ray.serve.config import AutoscalingContext

LOAD = "inter_token_load"  # each replica reports it, and 1 is all that it can keep up with


def policy(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """As many replicas as the open requests or the time between tokens call for."""
    for_requests, state = default_autoscaling_policy(context)
    loads = (context.aggregated_metrics or {}).get(LOAD, {})
    return max(for_requests, sum(loads.values())), state
