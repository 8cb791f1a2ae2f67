"""Who is calling, going by the key that they send."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

from pipit_server.errors import Forbidden, Unauthenticated

# A caller is known by a name that is safe to log: one of these, or "key-1", "key-2" and so on.
ANONYMOUS, ADMIN = "anonymous", "admin"


class Access:
    def __init__(self, api_keys: Sequence[str], admin_key: str | None) -> None:
        self._names: dict[bytes, str] = {}
        self.set_keys(api_keys, admin_key)

    def set_keys(self, api_keys: Sequence[str], admin_key: str | None) -> None:
        """A name is never given to another key, which would inherit its cached prefixes."""
        self.needs_key, self.has_admin = bool(api_keys), admin_key is not None
        self.has_several_keys = len(api_keys) > 1
        self._callers = [
            (digest, self._names.setdefault(digest, f"key-{len(self._names) + 1}"))
            for digest in map(_digest, api_keys)
        ]
        if admin_key is not None:
            self._callers.append((_digest(admin_key), ADMIN))

    def identify(self, headers: Mapping[str, str]) -> str:
        """Digests are compared, and all of them, so that the time taken tells nothing."""
        caller = ANONYMOUS
        if not self._callers:
            return caller
        scheme, _, key = _authorization(headers).partition(" ")
        if scheme.lower() == "bearer":
            sent = _digest(key.strip())
            for digest, name in self._callers:
                if hmac.compare_digest(sent, digest):
                    caller = name
        return caller

    def refusal(self, headers: Mapping[str, str]) -> Unauthenticated | None:
        if not self.needs_key or self.identify(headers) != ANONYMOUS:
            return None
        cause = (
            "the API key is not valid"
            if _authorization(headers)
            else "this server needs an API key"
        )
        return Unauthenticated(f"{cause}: send `Authorization: Bearer KEY`")

    def require_admin(self, caller: str) -> None:
        if not self.has_admin:
            raise Forbidden("models cannot be changed: the server was started without --admin-key")
        if caller != ADMIN:
            kind = Unauthenticated if caller == ANONYMOUS else Forbidden
            raise kind("changing models needs the admin key: send `Authorization: Bearer KEY`")


def _authorization(headers: Mapping[str, str]) -> str:
    """Anthropic's older clients send the key in a header of their own."""
    key = headers.get("x-api-key")
    return headers.get("authorization") or (f"Bearer {key}" if key else "")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
