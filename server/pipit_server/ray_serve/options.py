"""From a Serve config's `args` to a replica's settings and resources."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipit_server.config.options import OPTIONS
from pipit_server.config.settings import Settings, SettingsError, load_settings
from pipit_server.engine.limits import DEFAULTS

_SET_BY_RAY = ("host", "port", "grpc_port", "grace_seconds")  # set elsewhere in the Serve config
# Ignoring one of these would leave its user believing in something that is not there.
_UNSUPPORTED = {
    "tls_cert": "Ray's proxy holds the connections, so end TLS in front of it",
    "tls_key": "Ray's proxy holds the connections, so end TLS in front of it",
    "tls_client_ca": "Ray's proxy holds the connections, so end TLS in front of it",
    "admin_key": "a change would reach one replica only, so change `models` and deploy again",
    "otlp_endpoint": "use Ray Serve's own tracing",
}


def replica_flags(args: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The models and the flags. Ray reserves a core for each thread, so `threads` is always set."""
    flags = {"threads": 1} | {name.replace("-", "_"): value for name, value in args.items()}
    models: Any = flags.pop("models", [])
    if not isinstance(models, list) or not all(isinstance(model, str) for model in models):
        raise SettingsError(f"`models` must be a list of [NAME=]MODEL, but is {models!r}")
    known = [name for name in (*OPTIONS, "config") if name not in _SET_BY_RAY]
    if unknown := flags.keys() - set(known):
        raise SettingsError(f"unknown arg `{min(unknown)}`; they are models, {', '.join(known)}")
    return models, flags


def deployment_options(flags: Mapping[str, Any], *, cluster_has_gpus: bool) -> dict[str, Any]:
    device = flags.get("device", "auto")
    takes_gpu = device == "cuda" or (device == "auto" and cluster_has_gpus)
    batch = int(flags.get("max_running") or DEFAULTS["cuda" if takes_gpu else "cpu"].max_running)
    return {
        "ray_actor_options": {"num_cpus": flags["threads"], "num_gpus": int(takes_gpu)},
        # Two batches, so that the next is at hand. Ray's default of 5 would starve the first.
        "max_ongoing_requests": 2 * batch,
    }


def replica_settings(
    models: Sequence[str], flags: Mapping[str, Any], environment: Mapping[str, str]
) -> Settings:
    """Read on the replica's node, so that keys need not pass through the Serve config."""
    settings = load_settings(models, flags, environment)
    for name, reason in _UNSUPPORTED.items():
        if getattr(settings, name) is not None:
            raise SettingsError(f"`{name}` does not work on Ray Serve: {reason}")
    if settings.admits_anyone and not settings.no_auth:
        raise SettingsError(
            "Ray's gRPC proxy listens on every interface, so anyone could use this server: start "
            "each node with a key in PIPIT_API_KEY, or put `no_auth: true` in `args`"
        )
    return settings
