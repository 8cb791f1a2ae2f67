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
from pipit_server.rest.dialects.openai import embeddings, responses
from pipit_server.rest.dialects.openai import routes as openai
from pipit_server.rest.responses import ErrorFormat, native_error

# Routes are tried in this order, so the busiest come first.
DIALECTS = (
    *(native.dialect, classify.dialect, openai.dialect, tokens.as_tei, tokens.as_tgi, tgi.dialect),
    *(tei.dialect, embeddings.dialect, cohere.dialect, responses.dialect, anthropic.dialect),
    *(hugging_face.at_root, hugging_face.at_classify),
    *(kserve.dialect, admin.dialect, status.dialect),
)


def error_format_at(path: str) -> ErrorFormat:
    """For a request that reaches no route."""
    owners = (own for own in DIALECTS if own.prefix and f"{path}/".startswith(own.prefix))
    return next((own.error_format for own in owners), native_error)
