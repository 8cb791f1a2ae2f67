"""A server's URL, with the API key and the TLS files to reach it."""

import ipaddress
import os
from pathlib import Path
from urllib.parse import urlsplit

DEFAULT_URL = "http://127.0.0.1:8000"

File = str | os.PathLike[str]


class Endpoint:
    def __init__(
        self, url: str, key: str, tls_ca: File | None, tls_cert: File | None, tls_key: File | None
    ) -> None:
        try:
            parts = urlsplit(url)
            is_known = parts.scheme in ("http", "https", "grpc", "grpcs")
            is_sound = is_known and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ValueError(
                f"the URL must be like {DEFAULT_URL} or grpc://127.0.0.1:50051, with https or "
                f"grpcs for TLS, but is {url!r}"
            )
        self.url, self.tls_ca, self.tls_cert, self.tls_key = url, tls_ca, tls_cert, tls_key
        self.uses_grpc = parts.scheme in ("grpc", "grpcs")
        self.uses_tls = parts.scheme in ("https", "grpcs")
        self.is_local = _is_loopback(parts.hostname or "")  # which no proxy could reach
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        if not (key.isascii() and key.isprintable() and key == key.strip()):
            raise ValueError("the key must be printable ASCII, with no space or newline around it")
        files = [Path(file) for file in (tls_ca, tls_cert, tls_key) if file]
        if files and not self.uses_tls:
            raise ValueError(f"TLS files need an https or grpcs URL, but it is {url!r}")
        if tls_key and not tls_cert:
            raise ValueError("a TLS key needs its certificate")
        for file in files:
            if b"-----BEGIN" not in file.read_bytes():
                raise ValueError(f"{file} is not a PEM file")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
