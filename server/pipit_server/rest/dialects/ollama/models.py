"""Ollama's routes that describe models, and those that would change them on disk."""

from datetime import UTC, datetime
from typing import Any

from pipit_server.errors import Forbidden
from pipit_server.rest.dialects.foreign import Fields
from pipit_server.rest.dialects.ollama.requests import ModelBody
from pipit_server.rest.dialects.ollama.routes import error_format
from pipit_server.rest.http_call import HttpCall
from pipit_server.rest.openapi import example
from pipit_server.rest.routing import Dialect
from pipit_server.service.generate.served import ServedDecoder
from pipit_server.service.listing import Listing
from pipit_server.service.service import Service

dialect = Dialect("Ollama", error_format)

_API_VERSION = "0.24.0"  # Ollama's and not Pipit's, since clients compare it with Ollama's releases
_NEVER = 2**33  # a Unix time in the year 2242
_INSTEAD = {
    "/api/pull": "run `pipit pull ID` on the server, with the model's id on Hugging Face",
    "/api/delete": "run `hf cache rm model/ID` on the server",
    "/api/create": "add a [models.NAME] table to the file of `pipit serve --config FILE`",
    "/api/copy": "give a model another name with `pipit serve NAME=ID`",
    "/api/push": "run `hf upload ID FOLDER`",
}


class _ShowBody(ModelBody):
    name: str = ""  # the older word for `model`. Some clients send both, with one empty


@dialect.route("HEAD /api/version", None, is_listed=False)
@dialect.route("GET /api/version", None)
async def version(service: Service, call: HttpCall) -> Any:
    """The release of Ollama whose API this is."""
    return {"version": _API_VERSION}


@dialect.route("GET /api/tags", "list_models")
async def tags(service: Service, call: HttpCall) -> Any:
    """The language models and the embedding models, loaded or not."""
    await service.catalogue.discover()
    return {"models": [_card(listing) for listing in _listings(service, call)]}


@dialect.route("GET /api/ps", "list_models")
async def ps(service: Service, call: HttpCall) -> Any:
    """Those that are loaded, with their memory and the time at which they leave."""

    def loaded(listing: Listing) -> Fields:
        return _card(listing) | {
            "size": listing.memory_bytes,
            "size_vram": 0 if service.catalogue.device == "cpu" else listing.memory_bytes,
            "expires_at": _timestamp(listing.expires_at or _NEVER),
            "context_length": listing.context_length,
        }

    return {"models": [loaded(listing) for listing in _listings(service, call) if listing.model]}


@dialect.route("POST /api/show", "list_models", example(model="gpt2"))
async def show(service: Service, call: HttpCall, request: _ShowBody) -> Any:
    """What a model can do, and its context length. This does not load it."""
    listing = service.catalogue.asked_for(call, request.model or request.name)
    can = {"embedding": listing.kind == "embedding"}
    if isinstance(model := await service.catalogue.opened(listing.name), ServedDecoder):
        prompter = model.text.prompter
        can |= {"completion": True, "tools": bool(prompter), "insert": bool(model.text.infill)}
        can["thinking"] = bool(prompter and prompter.can_think)
    # Some clients learn what a model takes from the variables that its template names.
    variables = {"completion": "{{ .Prompt }}", "tools": "{{ .Tools }}", "insert": "{{ .Suffix }}"}
    return _card(listing) | {
        "capabilities": [name for name, is_able in can.items() if is_able],
        "template": "".join(text for name, text in variables.items() if can.get(name)),
        "parameters": f"num_ctx {listing.context_length}" if listing.context_length else "",
        "model_info": {
            "general.architecture": listing.kind,
            "general.parameter_count": listing.checkpoint.parameters,
            f"{listing.kind}.context_length": listing.context_length or 0,
        },
    }


async def change_the_disk(service: Service, call: HttpCall) -> Any:
    instead = _INSTEAD[call.request.scope["path"]]
    raise Forbidden(f"no request can change the models on Pipit's disk: {instead}")


for path in _INSTEAD:
    method = "DELETE" if path == "/api/delete" else "POST"
    dialect.route(f"{method} {path}", None, is_listed=False)(change_the_disk)


def _listings(service: Service, call: HttpCall) -> list[Listing]:
    service.catalogue.require_open()
    return [x for x in service.catalogue.listings(call) if x.kind in ("decoder", "embedding")]


def _card(listing: Listing) -> Fields:
    name = f"{listing.name}:latest"
    count = listing.checkpoint.parameters
    return {
        "name": name,
        "model": name,
        "modified_at": _timestamp(listing.created),
        "size": listing.file_bytes,
        "digest": listing.version,
        "details": {
            "format": "safetensors",
            "family": listing.kind,
            "families": [listing.kind],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
            "quantization_level": listing.describe()["dtype"],
        },
    }


def _timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat()
