"""The message that says the server is ready, and what to try first."""

from pipit_server.addresses import join_address, reached_at
from pipit_server.service.service import Service


def banner(service: Service, port: int, grpc_port: int) -> str:
    info, host = service.info(), reached_at(service.settings.host)
    url = f"{'https' if service.settings.tls_cert else 'http'}://{join_address(host, port)}"
    rows = [("model", _describe(model)) for model in info["models"]]
    rows.append(("device", f"{info['device']}, {info['threads']} threads"))
    if info["kernels"]:
        promise = "reproducible" if info["deterministic"] else "NOT reproducible"
        rows.append(("kernels", f"{info['kernels']}; seeded replies are {promise} under load"))
    rows += [
        ("REST", f"{url}  (playground at /, also /docs and /metrics)"),
        ("gRPC", join_address(host, grpc_port)),
    ]
    table = "\n".join(f"  {title:<8}{text}" for title, text in rows)
    variable = "${PIPIT_API_KEY%%,*}" if service.settings.has_several_keys else "$PIPIT_API_KEY"
    key = f' -H "Authorization: Bearer {variable}"' if service.access.needs_key else ""
    first = max(service.catalogue.models, key=lambda model: model.has_kv_cache)  # text, if any
    example = f"curl {url}{first.example}{key}"
    return f"\nPipit {info['version']} is ready.\n{table}\n\nTry:\n  {example}\n"


def _describe(model: dict[str, object]) -> str:
    context = f", context {model['context_length']}" if model.get("context_length") else ""
    return f"{model['name']}: {model['parameters']:,} parameters, {model['dtype']}{context}"
