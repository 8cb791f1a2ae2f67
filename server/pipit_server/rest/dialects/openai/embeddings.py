"""OpenAI's embeddings."""

import base64
from typing import Any, Literal

from pipit_server.engine.batch.messages import Floats
from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.long_lists import mapped
from pipit_server.rest.dialects import tei
from pipit_server.rest.dialects.openai.routes import error_format
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.openapi import example
from pipit_server.rest.routing import Dialect
from pipit_server.service.embed import tasks
from pipit_server.service.embed.schema import EmbedRequest
from pipit_server.service.service import Service

dialect = Dialect("OpenAI", error_format, MAX_UPLOAD_BYTES)


class EmbeddingsBody(EmbedRequest, tei.EmbeddingBody):
    encoding_format: Literal["float", "base64"] = "float"


def _translate(body: dict[str, Any]) -> EmbeddingsBody:
    texts = [given] if isinstance(given := body.get("input"), str) else given
    if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
        # Most such ids are in range, and would give a vector of some other text.
        raise InvalidRequest(
            "`input` must be text, since token ids are usually another model's. With LangChain, "
            "use OpenAIEmbeddings(check_embedding_ctx_length=False)",
            "input",
        )
    return EmbeddingsBody.parse(body | {"texts": texts}, {"texts": "input"})


def encode_vector(kind: str, vector: Floats) -> Any:
    if kind == "base64":
        return base64.b64encode(vector.astype("<f4").data).decode()
    return vector.tolist()


@dialect.route("POST /v1/embeddings", "embeddings", example(input=["A bird.", "A plane."]))
async def embeddings(service: Service, call: HttpCall) -> Any:
    """OpenAI's embeddings. It also takes the options of /embed."""
    request = await call.parse(_translate, await call.json())
    model = tei.choose(service, call, request, "embed")
    vectors, truncated, tokens = encoded = await tasks.embed(call, model, request, "input")
    tei.note(call, encoded)
    in_base64 = request.encoding_format == "base64"

    def entry(at: int) -> dict[str, Any]:
        embedding = encode_vector(request.encoding_format, vectors[at])
        was_cut = bool(truncated[at])
        return {"object": "embedding", "index": at, "embedding": embedding, "truncated": was_cut}

    return {
        "object": "list",
        "model": model.name,
        "model_version": model.version,
        "data": mapped(
            range(len(vectors)), entry, 4 + vectors.shape[1] // (16 if in_base64 else 1)
        ),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
