"""The image's health check: exits with 0 if the server in this container is ready."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection


def connect() -> HTTPConnection:
    port = int(os.environ.get("PIPIT_PORT") or 8000)
    if not os.environ.get("PIPIT_TLS_CERT"):
        return HTTPConnection("127.0.0.1", port, timeout=5)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # the certificate is for the public name, not for loopback
    return HTTPSConnection("127.0.0.1", port, timeout=5, context=context)


if __name__ == "__main__":
    connection = connect()
    try:
        connection.request("GET", "/ready")
        response = connection.getresponse()
    except OSError as error:
        sys.exit(f"no answer: {error}")
    sys.exit(0 if response.status == 200 else response.read().decode())
