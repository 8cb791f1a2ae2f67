"""A server's URL, with the API key and the TLS files to reach it."""

import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

DEFAULT_URL = "http://127.0.0.1:8000"

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(repr=False)
    tls_ca: File | None
    tls_cert: File | None
    tls_key: File | None

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_known = parts.scheme in ("http", "https", "grpc", "grpcs")
            is_sound = is_known and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ValueError(
                f"the URL must be like {DEFAULT_URL} or grpc://127.0.0.1:50051, with https or "
                f"grpcs for TLS, but is {self.url!r}"
            )
        key = self.api_key or ""
        if not (key.isascii() and key.isprintable() and key == key.strip()):
            raise ValueError("the key must be printable ASCII, with no space or newline around it")
        files = [Path(file) for file in (self.tls_ca, self.tls_cert, self.tls_key) if file]
        if files and not self.uses_tls:
            raise ValueError(f"TLS files need an https or grpcs URL, but it is {self.url!r}")
        if self.tls_key and not self.tls_cert:
            raise ValueError("a TLS key needs its certificate")
        for file in files:
            if b"-----BEGIN" not in file.read_bytes():
                raise ValueError(f"{file} is not a PEM file")

    @property
    def uses_grpc(self) -> bool:
        return urlsplit(self.url).scheme in ("grpc", "grpcs")

    @property
    def uses_tls(self) -> bool:
        return urlsplit(self.url).scheme in ("https", "grpcs")

    @property
    def is_local(self) -> bool:
        """Whether it is on loopback, which a proxy from the environment could not reach."""
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
