"""TLS and mutual TLS on both transports."""

import ssl

import grpc
import httpx
import pytest
import trustme

from pipit_proto.v1 import inference_pb2 as pb
from pipit_proto.v1 import inference_pb2_grpc
from pipit_server.config.settings import SettingsError, load_settings
from pipit_server.config.tls import load_tls
from tests.support.servers import serving

AUTHORITY = trustme.CA()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, own = tmp_path_factory.mktemp("tls"), AUTHORITY.issue_cert("127.0.0.1")
    blobs = {"cert": own.cert_chain_pems[0], "key": own.private_key_pem, "ca": AUTHORITY.cert_pem}
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return {name: str(folder / name) for name in blobs}


def answers(server, identity=None):
    """Whether REST and gRPC answer a client that trusts the authority."""
    context, pair = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ()
    AUTHORITY.configure_trust(context)
    if identity:
        identity.configure_cert(context)
        pair = (identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes())
    credentials = grpc.ssl_channel_credentials(AUTHORITY.cert_pem.bytes(), *pair)
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(server.grpc_address, credentials, options) as channel:
        return rest_answers(server.url, context), grpc_answers(channel)


def rest_answers(url, context):
    try:
        return httpx.get(f"{url}/info", verify=context, trust_env=False).status_code == 200
    except (httpx.TransportError, ssl.SSLError):
        return False


def grpc_answers(channel):
    try:
        return bool(
            inference_pb2_grpc.InferenceStub(channel).ListModels(pb.ListModelsRequest()).models
        )
    except grpc.RpcError:
        return False


@pytest.mark.slow
def test_tls(files):
    with serving("digits", "--tls-cert", files["cert"], "--tls-key", files["key"]) as server:
        assert answers(server) == (True, True)
        assert not rest_answers(server.url.replace("https", "http"), True)
        assert not grpc_answers(server.channel)


@pytest.mark.slow
def test_mutual_tls(files):
    flags = ("--tls-cert", files["cert"], "--tls-key", files["key"], "--tls-client-ca", files["ca"])
    with serving("digits", *flags) as server:
        assert answers(server, AUTHORITY.issue_cert("client")) == (True, True)
        assert answers(server) == (False, False)
        assert answers(server, trustme.CA().issue_cert("client")) == (False, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tls_client_ca": "ca"}, "needs both"),
        ({"tls_cert": "cert", "tls_key": "absent"}, "--tls-key: cannot read"),
        ({"tls_cert": "ca", "tls_key": "key"}, "a certificate and its unencrypted key"),
        ({"tls_cert": "cert", "tls_key": "key", "tls_client_ca": "key"}, "must hold certificates"),
    ],
)
def test_files_that_cannot_be_used(files, flags, message):
    with pytest.raises(SettingsError, match=message):
        load_tls(load_settings([], {flag: files.get(f, f) for flag, f in flags.items()}, {}))
