import asyncio
import io
import os
import socket
import ssl
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import torch
import trustme

from pipit_client import AsyncClient, Client
from pipit_model.classifiers.export.writing import export_classifier
from pipit_server.cli.main import main
from tests.support.servers import PIPIT, clean_environment, serving, wait_until

ROOT = Path(__file__).parents[2]


class Blocking:
    """Drives an AsyncClient or its stream from plain code, so that one test covers both kinds."""

    def __init__(self, inner, loop):
        self._inner, self._loop = inner, loop

    def __getattr__(self, name):
        method = getattr(self._inner, name)
        if name == "stream":
            return lambda *args, **options: Blocking(method(*args, **options), self._loop)
        return lambda *args, **options: self._loop.run(method(*args, **options))

    def __iter__(self):
        return self

    def __next__(self):
        async def read():
            return await anext(self._inner, None)

        if (delta := self._loop.run(read())) is None:
            raise StopIteration
        return delta


@pytest.fixture(params=["http", "http-async", "grpc", "grpc-async"])
def flavour(request):
    return request.param


@pytest.fixture
def connect(flavour):
    """Makes a client of each kind in turn. `server` has a `url` and a `grpc_address`."""
    clients = []

    def make(server, **settings):
        scheme = "grpcs" if server.url.startswith("https") else "grpc"
        url = f"{scheme}://{server.grpc_address}" if "grpc" in flavour else server.url
        if "async" in flavour:
            clients.append(Blocking(AsyncClient(url, **settings), loop))
        else:
            clients.append(Client(url, **settings))
        return clients[-1]

    with asyncio.Runner() as loop:
        yield make
        for client in clients:
            client.close()


@pytest.fixture
def client(connect, server):
    return connect(server)


@pytest.fixture
def nobody():
    """Stands for a server that is down: the port is ours, and nothing listens on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        yield SimpleNamespace(url=f"http://{address}", grpc_address=address)


@pytest.fixture(scope="session")
def guarded(tmp_path_factory, tiny_folder):
    """A server behind mutual TLS and keys. `tiny` takes one request at a time, and queues none.

    The labels and columns of `markup` are HTML.
    """
    folder, authority = tmp_path_factory.mktemp("guarded"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for side, name in (("server", "127.0.0.1"), ("client", "client@example.org")):
        issued = authority.issue_cert(name)
        issued.cert_chain_pems[0].write_to_path(folder / f"{side}.pem")
        issued.private_key_pem.write_to_path(folder / f"{side}.key")
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.eye(2)
    labels, columns = ["<img src=x>", "<b>bold</b>"], ["<i>a</i>", "b"]
    export_classifier(layer, folder / "markup", labels=labels, columns=columns)
    with serving(
        *(f"tiny={tiny_folder}", folder / "markup", "--max-running", 1, "--max-waiting", 0),
        *("--api-key", "user", "--admin-key", "admin", "--tls-client-ca", folder / "ca.pem"),
        *("--tls-cert", folder / "server.pem", "--tls-key", folder / "server.key"),
        connect=False,
    ) as server:

        def address(title):
            assert server.process.poll() is None, server.log
            lines = (line.split() for line in server.log.partition("Try:")[0].splitlines())
            return "Try:" in server.log and next(line[1] for line in lines if line[:1] == [title])

        url = wait_until(lambda: address("REST"))
        tls = ssl.create_default_context(cafile=folder / "ca.pem")
        tls.load_cert_chain(folder / "client.pem", folder / "client.key")
        how = {"verify": tls, "trust_env": False, "headers": {"authorization": "Bearer user"}}
        yield SimpleNamespace(
            url=url,
            metrics=lambda: httpx.get(f"{url}/metrics", **how).text,
            grpc_address=address("gRPC"),
            worker=server.worker,
            tls={
                "tls_ca": folder / "ca.pem",
                "tls_cert": folder / "client.pem",
                "tls_key": folder / "client.key",
            },
        )


@pytest.fixture(scope="session")
def run():
    """Runs a command in the repository's root. `pipit` is this environment's."""

    def run(*command, stdin="", cwd=ROOT, **environment):
        command = [*PIPIT, *command[1:]] if command[0] == "pipit" else command
        return subprocess.run(
            list(map(str, command)),
            input=stdin,
            capture_output=True,
            text=True,
            cwd=cwd,
            env=clean_environment(no_proxy="127.0.0.1", **environment),
        )

    return run


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `pipit` in this process, which spares each test the start of an interpreter."""
    monkeypatch.setattr(os, "environ", clean_environment())

    def run(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        code = main(list(map(str, arguments)))
        return SimpleNamespace(code=code, **capsys.readouterr()._asdict())

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def pipit(command, server, monkeypatch):
    """The same, beside the samples and with a server."""
    monkeypatch.chdir(ROOT / "docs/samples")
    os.environ["PIPIT_URL"] = server.url
    return command
