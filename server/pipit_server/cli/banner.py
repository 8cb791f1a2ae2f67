"""The message that says the server is ready, and what to try first."""

import json

from pipit_server.addresses import join_address
from pipit_server.service.served_decoder import ServedDecoder
from pipit_server.service.service import Service

_REACHED_AT = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def banner(service: Service, port: int, grpc_port: int) -> str:
    info, host = service.info(), service.settings.host
    host = _REACHED_AT.get(host, host)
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
    example = _example(service, url) + key
    return f"\nPipit {info['version']} is ready.\n{table}\n\nTry:\n  {example}\n"


def _describe(model: dict[str, object]) -> str:
    context = f", context {model['context_length']}" if model.get("context_length") else ""
    return f"{model['name']}: {model['parameters']:,} parameters, {model['dtype']}{context}"


def _example(service: Service, url: str) -> str:
    first = next((model for model in service.models if isinstance(model, ServedDecoder)), None)
    if first is None:
        model = service.models[0].describe()
        file = "rows.csv" if "columns" in model else "picture.jpg"
        return f"curl {url}/classify --data-binary @{file}"
    if first.text.template:
        body = {"messages": [{"role": "user", "content": "What is a pipit?"}], "max_tokens": 60}
    else:
        body = {"prompt": "Hello, my name is", "max_tokens": 20}
    return f"curl {url}/generate -d '{json.dumps(body)}'"
