"""The gRPC transport before stub servers: several replicas, and statuses that are not Pipit's."""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

import pipit_client
from pipit_proto.v1 import inference_pb2 as pb
from pipit_proto.v1 import inference_pb2_grpc
from tests.support.servers import wait_until

pytestmark = pytest.mark.parametrize("flavour", ["grpc", "grpc-async"])

MESSAGE_BYTES = 1000


class Replica(inference_pb2_grpc.InferenceServicer):
    def __init__(self, name):
        self._name = name

    def Detokenize(self, request, context):
        return pb.DetokenizeResponse(text=self._name)

    def GenerateStream(self, request, context):
        """The prompt names the status, which comes without details, as through Ray's proxy."""
        context.abort(grpc.StatusCode[request.prompt], "in a proxy's own words")


@contextlib.contextmanager
def replica(name):
    with ThreadPoolExecutor(1) as thread:
        server = grpc.server(thread, options=[("grpc.max_receive_message_length", MESSAGE_BYTES)])
        inference_pb2_grpc.add_InferenceServicer_to_server(Replica(name), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield SimpleNamespace(url="", grpc_address=address, stop=lambda: server.stop(0).wait())
        finally:
            server.stop(0).wait()


def test_calls_take_turns_among_the_addresses_of_a_name(connect, monkeypatch):
    with replica("a") as first, replica("b") as second:
        # gRPC's own list of addresses stands in for what DNS says of a headless Service.
        both = f"ipv4:{first.grpc_address},{second.grpc_address}"
        for api in (grpc, grpc.aio):
            real = api.insecure_channel
            monkeypatch.setattr(api, "insecure_channel", lambda _, how, real=real: real(both, how))
        client = connect(first)

        def answers(count):
            return Counter(client.detokenize([1]) for _ in range(count))

        wait_until(lambda: len(answers(2)) == 2, 20)  # both are connected
        assert answers(10) == {"a": 5, "b": 5}
        first.stop()
        assert answers(10) == {"b": 10}


def test_a_status_without_details_keeps_its_class(connect):
    with replica("a") as server:
        client = connect(server, retries=0)
        for status, kind in {
            "INVALID_ARGUMENT": pipit_client.InvalidRequest,
            "NOT_FOUND": pipit_client.ModelNotFound,
            "RESOURCE_EXHAUSTED": pipit_client.Overloaded,
            "UNAUTHENTICATED": pipit_client.Unauthenticated,
        }.items():
            with pytest.raises(kind, match="own words"):
                client.stream(status).result()
        with pytest.raises(pipit_client.TooLarge):
            client.stream("a" * MESSAGE_BYTES).result()


def test_a_number_that_no_field_can_hold_is_named(connect, nobody):
    client = connect(nobody, retries=0)
    with pytest.raises(pipit_client.InvalidRequest, match="`temperature` cannot be sent"):
        client.generate("a", temperature=10**400)
    with pytest.raises(pipit_client.InvalidRequest, match="`features` cannot be sent"):
        client.classify([10**400])
