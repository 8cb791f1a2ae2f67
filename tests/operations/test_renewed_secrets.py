"""SIGHUP: keys and certificates are read again."""

import signal
import ssl

import pytest
import trustme

from pipit_client import Client, PipitError, Unauthenticated
from tests.support.servers import serving, wait_until

pytestmark = pytest.mark.slow


def issue(served, kept):
    """A new authority. Its server's files replace those in `served`; its client's are `kept`."""
    authority = trustme.CA()
    kept.mkdir()
    for name, folder in (("127.0.0.1", served), ("client", kept)):
        issued = authority.issue_cert(name)
        authority.cert_pem.write_to_path(folder / "ca")
        issued.cert_chain_pems[0].write_to_path(folder / "cert")
        issued.private_key_pem.write_to_path(folder / "key")
    return {f"tls_{name}": kept / name for name in ("ca", "cert", "key")}


def hang_up(server, expected):
    before = server.log.count(expected)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.log.count(expected) > before)


def answers(url, key, tls):
    with Client(url, api_key=key, retries=0, **tls) as client:
        try:
            return bool(client.models())
        except Unauthenticated:
            return "key refused"
        except (PipitError, ssl.SSLError):
            return False


@pytest.mark.parametrize("scheme", ["https", "grpcs"])
def test_new_secrets_take_over_and_an_open_stream_ends_whole(scheme, tiny_folder, tmp_path):
    old, keys = issue(tmp_path, tmp_path / "old"), tmp_path / "keys"
    keys.write_text("old-key\n")
    flags = ["--api-key-file", keys, "--tls-client-ca", tmp_path / "ca"]
    flags += ["--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key"]
    with serving(tiny_folder, *flags) as server:
        url = server.url if scheme == "https" else f"grpcs://{server.grpc_address}"
        with Client(url, api_key="old-key", **old) as client:
            stream = client.stream("Hello", max_tokens=100, ignore_eos=True)
            next(stream)
            (worker := server.worker).suspend()  # so that the stream is open at the signal
            try:
                new = issue(tmp_path, tmp_path / "new")
                keys.write_text("new-key\nother-key\n")
                hang_up(server, "Read the API keys (2) and the certificates again")
            finally:
                worker.resume()
            assert len(stream.result().token_ids) == 100

        assert answers(url, "new-key", new) is True
        assert answers(url, "old-key", new) == "key refused"
        assert answers(url, "new-key", old | {"tls_ca": new["tls_ca"]}) is False
        assert answers(url, "new-key", new | {"tls_ca": old["tls_ca"]}) is False

        for damaged, text in ((keys, ""), (tmp_path / "cert", "half a certificate")):
            keys.write_text("third-key\n")
            damaged.write_text(text)
            hang_up(server, "stay as they were")
            assert answers(url, "new-key", new) is True
        assert not any(f"{own}-key" in server.log for own in ("old", "new", "third"))
