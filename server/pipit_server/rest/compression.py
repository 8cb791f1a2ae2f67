"""Undoes a request's Content-Encoding."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from pipit_server.errors import InvalidRequest

_STEP_BYTES = 1 << 20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class BodyDecoder:
    def __init__(self, content_encoding: str) -> None:
        """Some clients put a charset in this header, so an unknown name is ignored."""
        self._name = name = content_encoding.strip().lower()
        if name in ("br", "zstd", "compress") or "," in name:
            raise InvalidRequest(f"the body is in {name!r:.40}; Pipit decodes gzip and deflate")
        self.is_compressed = name in ("gzip", "x-gzip", "deflate")
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if self.is_compressed else None

    async def decode(self, data: bytes, is_last: bool) -> AsyncIterator[bytes]:
        """In steps, since a few bytes can stand for a thousand times as many."""
        if (inflater := self._inflater) is None:
            yield data
            return
        try:
            while step := inflater.decompress(data, _STEP_BYTES):
                yield step
                await asyncio.sleep(0)
                data = inflater.unconsumed_tail
        except zlib.error as error:
            raise InvalidRequest(f"the body is not valid {self._name}: {error}") from None
        if inflater.unused_data or (is_last and not inflater.eof):
            cause = "goes on after its end" if inflater.eof else "is cut short"
            raise InvalidRequest(f"the body is not valid {self._name}: it {cause}")
