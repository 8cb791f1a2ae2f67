"""Pipit's own call to classify, with the reply that both REST and gRPC send."""

from typing import Any, cast

import numpy as np

from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.long_lists import mapped
from pipit_server.service.admission.call import Call
from pipit_server.service.classify.inputs import ClassifyOptions, Images, Inputs, Pixels
from pipit_server.service.classify.served import Classified, Outputs, ServedClassifier
from pipit_server.service.embed import tasks
from pipit_server.service.embed.entities import find_entities
from pipit_server.service.embed.schema import EntitiesRequest, ScoreRequest
from pipit_server.service.embed.served import ServedEncoder
from pipit_server.service.service import Service


async def classify(
    service: Service, call: Call, inputs: Inputs, options: ClassifyOptions
) -> dict[str, Any]:
    """With the named model, or else with the first that can take the input."""
    catalogue = service.catalogue
    if catalogue.named(call, options.model):
        defaults = []
    elif isinstance(inputs, Images | Pixels):
        if not (defaults := catalogue.names_for("images")):
            raise InvalidRequest("none of the models classifies images", "images")
    elif len(catalogue.table_models) == 1:
        defaults = catalogue.names_for("rows")
    else:
        defaults = [await _default_for_rows(service, call, inputs, options)]
    model = catalogue.choose(call, ServedClassifier, options.model, defaults)
    return reply(model, await model.classify(call, inputs, options))


async def _default_for_rows(
    service: Service, call: Call, inputs: Inputs, options: ClassifyOptions
) -> str:
    """The name of the first model that the rows fit, even if it has since been replaced."""
    service.catalogue.require_open()
    loaded, refusals = {model.name for model in service.catalogue.models}, {}
    for model in list(service.catalogue.table_models.values()):
        try:
            await cast(ServedClassifier, model).check(call, inputs, options)
            return model.name
        except InvalidRequest as error:
            refusals[model.name] = str(error) if model.name in loaded else "it is unloaded"
    message = "; ".join(f"{name}: {cause}" for name, cause in refusals.items())
    lack = "none of the models classifies rows, and this input is not a picture"
    raise InvalidRequest(message or lack, "features")


async def classify_texts(
    call: Call, model: ServedEncoder, texts: object, options: ClassifyOptions
) -> dict[str, Any]:
    fields = {"texts": texts, "truncate": options.truncate, "timeout": options.timeout}
    errors: dict[int, str] | None = {} if options.on_error == "skip" else None
    if model.checkpoint.kind == "token-classifier":
        if options.logits:
            raise InvalidRequest(f"{model.name} finds entities, which have no `logits`", "logits")
        return await _entities(call, model, await call.parse(EntitiesRequest.parse, fields), errors)
    request = await call.parse(ScoreRequest.parse, fields)
    encoded, scores, order = await tasks.score(call, model, request, errors=errors)
    ranked = np.hstack([order[:, :1], order[:, : options.top_k]])
    outputs: Outputs = {"ranked": ranked, "truncated": encoded.truncated}
    outputs["ranked_scores"] = np.take_along_axis(scores, ranked, axis=1)
    outputs |= {"logits": encoded.values} if options.logits else {}
    return reply(model, Classified(outputs, errors or {}))


async def _entities(
    call: Call, model: ServedEncoder, request: EntitiesRequest, errors: dict[int, str] | None
) -> dict[str, Any]:
    found = await find_entities(call, model, request, errors=errors)

    def describe(item: int) -> dict[str, Any]:
        if errors and item in errors:
            return _skipped(errors[item])
        return {"entities": found.of(item), "truncated": bool(found.encoded.truncated[item])}

    return {"model": model.name, "model_version": model.version, "results": found.by_text(describe)}


def _skipped(cause: str) -> dict[str, Any]:
    return {"error": {"message": cause, "type": InvalidRequest.type}}


def reply(model: ServedClassifier | ServedEncoder, result: Classified) -> dict[str, Any]:
    labels, outputs = model.checkpoint.labels, result.outputs
    ranked, logits = outputs["ranked"], outputs.get("logits")
    extras: list[str] = [name for name in ("logits", "truncated") if name in outputs]

    def describe(item: int) -> dict[str, Any]:
        origin = {"origin": result.origins[item]._asdict()} if result.origins else {}
        if item in result.errors:
            return _skipped(result.errors[item]) | origin
        scored = zip(ranked[item].tolist(), outputs["ranked_scores"][item].tolist(), strict=True)
        best, *top = ({"label": labels[i], "index": i, "score": score} for i, score in scored)
        others = {name: outputs[name][item].tolist() for name in extras}
        if item in result.warnings:
            others["warnings"] = result.warnings[item]
        return best | {"top": top} | others | origin

    weight = ranked.shape[1] + (0 if logits is None else logits.shape[1])
    results = mapped(range(len(ranked)), describe, weight)
    notes = {"notes": result.notes} if result.notes else {}
    return {"model": model.name, "model_version": model.version, "results": results, **notes}
