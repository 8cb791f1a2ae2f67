"""The image's health check: exits with 0 if the server is ready.

Its argument is the container's first process, whose command line holds the server's flags.
"""

import argparse
import os
import socket
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

import psutil

from pipit_server.addresses import reached_at
from pipit_server.cli import serve
from pipit_server.config.settings import Settings, load_settings


def settings_of(process: psutil.Process) -> Settings:
    parser, words = argparse.ArgumentParser(), process.cmdline()
    serve.add_arguments(parser)
    # Under an init or a script, `serve` comes later or not at all.
    args = parser.parse_args(words[words.index("serve") + 1 :] if "serve" in words else [])
    return load_settings(args.models, vars(args), os.environ)


def why_not_ready(settings: Settings) -> str | None:
    address = reached_at(settings.host), settings.port
    if settings.tls_client_ca:  # we have no certificate to show, so an open port has to do
        socket.create_connection(address, timeout=5).close()
        return None
    connection = HTTPConnection(*address, timeout=5)
    if settings.tls_cert:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE  # the certificate is for the public name
        connection = HTTPSConnection(*address, timeout=5, context=context)
    connection.request("GET", "/ready")
    response = connection.getresponse()
    return None if response.status == 200 else response.read().decode()


if __name__ == "__main__":
    try:
        sys.exit(why_not_ready(settings_of(psutil.Process(int(sys.argv[1])))))
    except OSError as error:
        sys.exit(f"no answer: {error}")
