"""The public surface as lines of text, found from outside as far as that is possible.

`python -m tests.surface.describe` adds what is new to released.txt. It never removes a line.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import pkgutil
import re
import tempfile
from pathlib import Path
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

import pipit_client
from pipit_proto.kserve import open_inference_pb2
from pipit_proto.v1 import admin_pb2, inference_pb2
from pipit_server.cli.main import main
from tests.support.servers import serving

RELEASED = Path(__file__).with_name("released.txt")

PYTHON_NAMES = [
    *(f"pipit_client.{name}" for name in pipit_client.__all__),
    *(f"pipit_server.{name}" for name in ("Classifier", "Encoder", "LanguageModel")),
    "pipit_server.engine.limits.PoolTooLargeError",
    "pipit_model.export_classifier",
    "pipit_model.checkpoint.errors.CheckpointError",
    "pipit_model.classifiers.errors.ExportError",
    "pipit_model.classifiers.tables.CategoryColumn",
    "pipit_model.classifiers.tables.NumberColumn",
    "pipit_model.kernels.selection.DeviceError",
]
# Of these, only building one and reading its fields is public.
_PLAIN_DATA = ("CategoryColumn", "NumberColumn")
_UNLISTED_ROUTES = [
    *(f"GET {path}" for path in ("/", "/docs", "/openapi.json")),
    *(f"HEAD {path}" for path in ("/health", "/ready")),
    "GET /v2/models/digits/versions/1",
    "GET /v2/models/digits/versions/1/ready",
    "POST /v2/models/digits/versions/1/infer",
]


def describe(server):
    """`server` must hold a language model, and `digits`."""
    return {*_routes(server), *_metrics(server), *_commands(), *_config(), *_protos(), *_python()}


def _routes(server):
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            route = f"route {method.upper()} {path}"
            yield f"{route} as {operation['operationId']}"
            for parameter in operation.get("parameters", []):
                yield f"{route} {parameter['in']} {parameter['name']}"
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from (f"{route} body {name}" for name in body["schema"].get("properties", ()))
    for route in _UNLISTED_ROUTES:
        if server.http.request(*route.split()).status_code not in (404, 405):
            yield f"route {route}"


def _metrics(server):
    server.generate(prompt="a", max_tokens=2)
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        if family.name.startswith("pipit_") and not family.name.endswith("_created"):
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            yield " ".join(["metric", family.name, family.type, *sorted(labels)])


def _commands():
    with patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with contextlib.suppress(SystemExit):
            main([])
    return _arguments("command pipit", parse.call_args.args[0])


def _arguments(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _arguments(f"{command} {name}", inner)
        elif not isinstance(action, argparse._HelpAction):
            listed = action.metavar.split("|") if "|" in (action.metavar or "") else ()
            for name in action.option_strings or [action.dest.upper()]:
                yield f"{command} {name}{' (required)' * bool(action.required)}"
                yield from (f"{command} {name} {choice}" for choice in action.choices or listed)


def _config():
    """The refusal of an unknown key lists the known ones. Each is also a PIPIT_ variable."""
    for table in ("", "[models.NAME]\n"):
        with tempfile.NamedTemporaryFile("w") as file, io.StringIO() as errors:
            file.write(f"{table}unknown = 1")
            file.flush()
            with contextlib.redirect_stderr(errors):
                main(["serve", "--config", file.name])
            keys = re.search("the keys are (.*)", errors.getvalue())[1].split(", ")
        yield from (" ".join(["config", *table.split(), key]) for key in keys)


def _protos():
    for module in (inference_pb2, admin_pb2, open_inference_pb2):
        for message in module.DESCRIPTOR.message_types_by_name.values():
            yield from _proto_fields(message)
        for service in module.DESCRIPTOR.services_by_name.values():
            for rpc in service.methods:
                reply = f"{'stream ' * rpc.server_streaming}{rpc.output_type.name}"
                yield f"rpc {module.__name__} {rpc.full_name}({rpc.input_type.name}) {reply}"


def _proto_fields(message):
    for field in message.fields:
        kind = field.message_type.name if field.message_type else f"type {field.type}"
        count = "repeated " if field.is_repeated else "optional " * field.has_presence
        yield f"proto {field.full_name} = {field.number}, {count}{kind}"
    for nested in message.nested_types:
        yield from _proto_fields(nested)


def _python():
    for name in PYTHON_NAMES:
        thing = pkgutil.resolve_name(name)
        if not inspect.isclass(thing):
            yield from _signature(name, thing)
            continue
        bases = [base.__name__ for base in thing.__mro__[1:-1] if _is_public(base)]
        yield from (f"python {name} is a {base}" for base in bases or ["class"])
        if issubclass(thing, dict):
            yield from (f"python {name}[{key!r}]" for key in thing.__annotations__)
            continue
        if dataclasses.is_dataclass(thing):
            yield from (f"python {name}.{field.name}" for field in dataclasses.fields(thing))
        specials = "__a?(enter|iter)" if name.endswith("Stream") else "__(init|a?enter)"
        for member, value in inspect.getmembers(thing):
            is_public = member[0] != "_" and thing.__name__ not in _PLAIN_DATA
            if inspect.isfunction(value) and (is_public or re.match(specials, member)):
                yield from _signature(f"{name}.{member}", value)
            elif is_public and isinstance(value, str):
                yield f"python {name}.{member} = {value!r}"


def _is_public(base):
    return base.__module__ == "builtins" or base.__name__ in pipit_client.__all__


def _signature(name, function):
    yield f"python {'async ' * inspect.iscoroutinefunction(function)}{name}()"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self":
            position = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            yield f"python {name}({each.replace(annotation=each.empty)}){position}"


if __name__ == "__main__":
    with serving("openai-community/gpt2", "digits") as server:
        lines = describe(server) | set(RELEASED.read_text().splitlines())
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(lines)))
