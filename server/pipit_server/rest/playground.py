"""The playground: one page, its files and those of /docs, none of which needs a key."""

import base64
import hashlib
import mimetypes
import re
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import StaticFiles

_FOLDER = Path(__file__).with_name("static")
[_INLINE_SCRIPT] = re.findall(rb"<script>(.*)</script>", (_FOLDER / "index.html").read_bytes())
_INLINE_HASH = base64.b64encode(hashlib.sha256(_INLINE_SCRIPT).digest()).decode()
_HEADERS = {
    # The browser itself then refuses other origins, and any text that a script treats as markup.
    "content-security-policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'; "
    f"script-src 'self' 'sha256-{_INLINE_HASH}'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class _Files(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_HEADERS)
        return response


def add_playground(app: FastAPI) -> None:
    mimetypes.add_type("text/javascript", ".js")  # some systems call it plain text
    files = _Files(directory=_FOLDER)

    async def home(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    app.add_route("/", home, include_in_schema=False)
    app.mount("/static/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))
    app.mount("/static", files)
