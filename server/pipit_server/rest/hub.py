"""POST /, where `InferenceClient(url)` sends every task."""

from typing import Any

from fastapi import APIRouter, Request, Response

from pipit_server.rest import classify, tgi
from pipit_server.rest.exchange import MAX_UPLOAD_BYTES, Exchange, Handled
from pipit_server.rest.openapi import documented
from pipit_server.service.classify_inputs import is_image

router = APIRouter(tags=["TGI"])


@router.post("/", **documented(tgi.EXAMPLE, reply=[{"generated_text": "Hello, my name is John."}]))
async def any_task(request: Request) -> Response:
    """Generate in TGI's dialect, with the prompt in the text by default; or classify a picture."""
    return Handled(request, "generate", _any_task, tgi.error_format, MAX_UPLOAD_BYTES)


async def _any_task(exchange: Exchange) -> Any:
    if not exchange.looks_like_json and await exchange.call.parse(is_image, exchange.body):
        return await classify.classify_for_hub(exchange, None)
    raw = await exchange.json()
    if await exchange.call.parse(classify.holds_image, raw):
        return await classify.classify_for_hub(exchange, raw)
    return await tgi.generate(exchange, raw, at_root=True)
