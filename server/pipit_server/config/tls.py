"""The certificates that both transports use."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from pipit_server.config.settings import Settings, SettingsError


@dataclass(frozen=True, repr=False)
class Tls:
    context: ssl.SSLContext
    # gRPC has a TLS library of its own, which takes PEM.
    certificates: bytes
    key: bytes
    client_authorities: bytes | None


def load_tls(settings: Settings) -> Tls | None:
    cert, key, authorities = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or authorities):
        return None
    if not (cert and key):
        raise SettingsError("TLS needs both --tls-cert and --tls-key")
    tls = Tls(
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        _read(cert, "--tls-cert"),
        _read(key, "--tls-key"),
        _read(authorities, "--tls-client-ca") if authorities else None,
    )
    try:
        # With no password at all, OpenSSL would ask for one on the terminal.
        tls.context.load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise SettingsError(
            f"{cert} and {key} must be a certificate and its unencrypted key, in PEM: {error}"
        ) from None
    if authorities:
        tls.context.verify_mode = ssl.CERT_REQUIRED
        # A resumed session is not verified again, and would outlive a withdrawn authority.
        tls.context.options |= ssl.OP_NO_TICKET
        tls.context.num_tickets = 0
        try:
            tls.context.load_verify_locations(authorities)
        except ssl.SSLError as error:
            raise SettingsError(f"{authorities} must hold certificates in PEM: {error}") from None
    return tls


def _read(path: str, flag: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise SettingsError(f"{flag}: cannot read {path}: {error.strerror}") from None
