"""Keys, CORS, and who may listen beyond loopback."""

import re

import grpc
import httpx
import pytest
from fastapi.routing import iter_route_contexts
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from pipit_server.cli.serve import check_exposure
from pipit_server.config.settings import SettingsError, load_settings
from pipit_server.rest.app import create_app
from pipit_server.service.service import Service
from tests.operations.support import ADMIN, ALICE, BOB, as_caller, bearer
from tests.support.servers import TRANSPORTS, Refused


@pytest.fixture
def stranger(keyed):
    with httpx.Client(base_url=keyed.url, trust_env=False) as client:
        yield client


def test_every_route_needs_a_key_except_probes_and_pages(stranger):
    routes = iter_route_contexts(create_app(Service(load_settings([], {}, {}))).routes)
    calls = {(method, route.path) for route in routes for method in route.methods or ["GET"]}
    assert {("POST", "/"), ("GET", "/metrics"), ("PUT", "/admin/models/{name}")} <= calls
    answered = {
        (method, path.partition("/{")[0])
        for method, path in calls
        if stranger.request(method, re.sub(r"{.*?}", "x", path)).status_code != 401
    }
    assert {method for method, _ in answered} <= {"GET", "HEAD"}
    assert {path for _, path in answered} - {"/static"} == {
        *("/", "/docs", "/openapi.json", "/static/swagger"),
        *("/health", "/ready", "/v2/health/live", "/v2/health/ready"),
    }


class _WithKey(grpc.StreamStreamClientInterceptor):
    def intercept_stream_stream(self, continuation, details, requests):
        return continuation(details._replace(metadata=list(bearer(ALICE).items())), requests)


def test_every_rpc_needs_a_key_except_probes(keyed):
    database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(keyed.channel, _WithKey()))
    pool, names, answered = DescriptorPool(database), database.get_services(), set()
    assert {"pipit.v1.Admin", "grpc.reflection.v1alpha.ServerReflection"} <= set(names)
    for name in names:
        for method in pool.FindServiceByName(name).methods:
            call = keyed.channel.unary_stream(f"/{name}/{method.name}")(b"")
            try:
                next(call)
            except grpc.RpcError:
                if call.code() == grpc.StatusCode.UNAUTHENTICATED:
                    continue
            call.cancel()
            answered.add(method.name)
    assert answered == {"Check", "Watch", "ServerLive", "ServerReady"}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_which_keys_are_taken(keyed, transport):
    for key in (ALICE, BOB, ADMIN):
        assert as_caller(keyed, key).generate(transport, prompt="a", max_tokens=1)["token_ids"]
    for key in (ALICE[:-1], ALICE + "x", ALICE.upper(), "# Bob"):
        with pytest.raises(Refused, match="unauthenticated: the API key is not valid") as raised:
            as_caller(keyed, key).generate(transport, prompt="a")
        assert raised.value.status in (401, grpc.StatusCode.UNAUTHENTICATED)


def test_a_refusal_says_how_to_send_a_key_and_is_counted(keyed, stranger):
    before = keyed.metric("requests_total", outcome="unauthenticated")
    for headers in ({}, {"authorization": ALICE}, {"authorization": b"Bearer \xff"}):
        response = stranger.get("/info", headers=headers)
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert keyed.metric("requests_total", outcome="unauthenticated") == before + 3


def test_each_key_has_its_own_prefix_cache(keyed):
    request = {"prompt": list(range(900, 940)), "max_tokens": 1}
    bob = as_caller(keyed, BOB)
    replies = [caller.generate(**request) for caller in (keyed, keyed, bob, bob)]
    assert [reply["usage"]["cached_tokens"] for reply in replies] == [0, 32, 0, 32]


def test_cors_lets_in_only_the_named_origin(stranger):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    for origin, allowed in [("https://app.example",) * 2, ("https://other.example", None)]:
        preflight = stranger.options("/generate", headers=asking | {"origin": origin})
        refusal = stranger.post("/generate", headers={"origin": origin})
        for response in (preflight, refusal):
            assert response.headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ({"host": "0.0.0.0", "no_auth": True}, None),
        ({"host": "0.0.0.0", "tls_client_ca": "a", "tls_cert": "c"}, None),
        ({"host": "::", "admin_key": "k", "no_auth": True}, "in the clear"),
        ({"host": "0.0.0.0", "api_key": ["k"]}, "in the clear"),
        ({"host": "0.0.0.0", "api_key": ["k"], "tls_cert": "c"}, None),
        *(({"host": host}, None) for host in ("127.0.0.1", "::1", "localhost")),
    ],
)
def test_what_may_listen(caplog, flags, warning):
    check_exposure(load_settings([], flags, {}))
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1", "localhost.example"])
@pytest.mark.parametrize("more", ["", "admin_key = 'k'", "tls_cert = 'c'", "no_auth = false"])
def test_a_config_without_a_key_opens_but_may_not_listen_beyond_loopback(tmp_path, host, more):
    (config := tmp_path / "pipit.toml").write_text(f"host = '{host}'\n{more}")
    settings = load_settings([], {"config": config}, {"PIPIT_API_KEY": ""})
    with pytest.raises(SettingsError, match=r"PIPIT_API_KEY .* --no-auth"):
        check_exposure(settings)


def test_where_keys_come_from(tmp_path):
    file = tmp_path / "keys"
    file.write_bytes(b"\xef\xbb\xbfc\r\n# a comment\r\na\r\n")
    settings = load_settings([], {"api_key_file": str(file)}, {"PIPIT_API_KEY": "a, b"})
    assert settings.api_key == ("a", "b", "c")
    file.write_text("# none yet\n")
    for flags, message in [
        ({"api_key_file": str(file)}, "holds no key"),
        ({"api_key_file": str(tmp_path / "absent")}, "cannot read"),
        ({"api_key": [""]}, "not empty"),
        ({"admin_key": "a secret"}, "no space"),
    ]:
        with pytest.raises(SettingsError, match=message) as raised:
            load_settings([], flags, {})
        assert "secret" not in str(raised.value)
