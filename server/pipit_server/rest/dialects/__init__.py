"""One file or folder for each dialect. They only translate: checks and limits are the service's."""

from pipit_server.rest.dialects import (
    admin,
    anthropic,
    classify,
    cohere,
    hugging_face,
    kserve,
    native,
    status,
    tei,
    tgi,
    tokens,
)
from pipit_server.rest.dialects.ollama import models as ollama_models
from pipit_server.rest.dialects.ollama import routes as ollama
from pipit_server.rest.dialects.openai import embeddings, responses
from pipit_server.rest.dialects.openai import routes as openai
from pipit_server.rest.responses import ErrorFormat, native_error
from pipit_server.rest.routing import Route

# Routes are tried in this order, so the busiest come first.
DIALECTS = (
    *(native.dialect, classify.dialect, openai.dialect, tokens.as_tei, tokens.as_tgi, tgi.dialect),
    *(tei.dialect, embeddings.dialect, cohere.dialect, responses.dialect, anthropic.dialect),
    *(ollama.dialect, ollama.for_embedding, ollama_models.dialect),
    *(hugging_face.at_root, hugging_face.at_classify),
    *(kserve.dialect, admin.dialect, status.dialect),
)
ROUTES: dict[str, list[Route]] = {}  # by method and path, which several dialects may share
for route in (route for dialect in DIALECTS for route in dialect.routes):
    ROUTES.setdefault(route.address, []).append(route)


def error_format_at(path: str) -> ErrorFormat:
    """The error format for a request that reaches no route, going by its path."""
    owners = (
        dialect for dialect in DIALECTS if dialect.prefix and f"{path}/".startswith(dialect.prefix)
    )
    return next((dialect.error_format for dialect in owners), native_error)
