"""Tells which requests a foreign web page may have had a browser send.

Neither loopback nor a firewall keeps pages out. Any page can POST to an address that its browser
reaches, and one whose name is then pointed at that address (DNS rebinding) can read replies too.
"""

import ipaddress
import shlex
from collections.abc import Iterable, Mapping

from pipit_server.errors import Forbidden


class PagePolicy:
    def __init__(self, origins: Iterable[str], host: str) -> None:
        self._origins = set(origins)
        # Without their ports, which a proxy may drop from `Host`.
        self._names = {_name(_authority(origin)) for origin in self._origins}
        self._names |= {"localhost", host.lower()}

    def refusal(self, headers: Mapping[str, str], scheme: str) -> Forbidden | None:
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin in self._origins or (origin is None and not _is_browser(headers)):
            return None
        # The browser sets this header, so it is right even if a proxy has rewritten `Host`.
        is_same_origin = headers.get("sec-fetch-site") == "same-origin"
        if self._is_ours(_name(host)) and (
            origin is None or is_same_origin or _authority(origin) == host
        ):
            return None
        page = shlex.quote((origin or f"{scheme}://{host}")[:300])
        return Forbidden(
            f"this server has no API key, so it refuses web pages from {page}; if that address "
            f"is yours, as behind a proxy, start the server with --cors-origin {page}"
        )

    def _is_ours(self, name: str) -> bool:
        """Nobody can rebind an IP address, or *.localhost, which browsers resolve themselves."""
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._names or name.endswith(".localhost")
        return True


def _is_browser(headers: Mapping[str, str]) -> bool:
    """Judges a request without `Origin`. Browsers omit `Sec-Fetch-Site` on plain remote HTTP.

    Programs send some of a browser's headers: PowerShell is "Mozilla/5.0" too, and Node's fetch
    has `Accept-Language` and `Sec-Fetch-Mode`.
    """
    return "sec-fetch-site" in headers or (
        "accept-language" in headers and headers.get("user-agent", "").startswith("Mozilla/")
    )


def _authority(origin: str) -> str:
    return origin.partition("://")[2]


def _name(authority: str) -> str:
    name, _, port = authority.rpartition(":")
    return (name if name and port.isdecimal() else authority).strip("[]").lower()
