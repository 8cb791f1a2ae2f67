"""No request, however odd, gets a 5xx or harms the server."""

import contextlib
import json
import struct

import grpc
import pytest
import schemathesis
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from pipit_server.rpc import admin, inference, kserve
from pipit_server.service.classify.open_inference import DATATYPES
from tests.operations.fuzzing import JSON, WORDS, damaged, examples, mutated
from tests.operations.support import ALICE, bearer

pytestmark = pytest.mark.slow

# Fuzzed requests are not about time, and a `timeout` of a nanosecond rightly gets a 504.
_ALLOWED_CODES = {"INVALID_ARGUMENT", "NOT_FOUND", "PERMISSION_DENIED", "DEADLINE_EXCEEDED"}
_METHODS = [rpc for api in (inference, kserve, admin) for rpc in api.DESCRIPTOR.methods]


def check(response):
    assert response.status_code < 500 or response.status_code == 504, response.text
    assert response.status_code != 424, response.text  # TGI's word for 500


def test_schemathesis_finds_no_server_error(keyed):
    schema = schemathesis.openapi.from_dict(keyed.http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 20
    for operation in operations:
        takes_body = operation.method.upper() == "POST"
        modes = list(GenerationMode) if takes_body else [GenerationMode.POSITIVE]

        @settings(max_examples=examples(15 if takes_body else 3))
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
        def send(case):
            # By our own client, so that it is sure to go to our server and to carry the key.
            how = case.as_transport_kwargs(base_url=keyed.url)
            body = how.get("data") or json.dumps(how.get("json"))
            assert how["url"].startswith(keyed.url)
            content = body if isinstance(body, str | bytes) else json.dumps(body)
            check(
                keyed.http.request(case.method, how["url"], params=how["params"], content=content)
            )

        send()


_CHAT = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
_TENSOR = {"name": "features", "datatype": "FP32", "shape": [1, 64], "data": [0] * 64}
_SOUND_BODIES = [
    (
        "/generate",
        {"prompt": [1], "max_tokens": 2, "stop": ["a"], "logit_bias": {"1": 1}, "top_k": 2},
    ),
    (
        "/generate",
        {"prompts": ["a"], "max_tokens": 2, "json_schema": {"type": "array", "items": {}}},
    ),
    (
        "/generate",
        {
            "inputs": "a",
            "parameters": {"max_new_tokens": 2, "grammar": {"type": "regex", "value": "a"}},
        },
    ),
    (
        "/api/generate",
        {"prompt": "a", "keep_alive": "5m", "format": "json", "options": {"num_predict": 2}},
    ),
    ("/v1/completions", {"prompt": ["a"], "max_tokens": 2, "n": 2, "echo": True, "logprobs": 1}),
    (
        "/v1/chat/completions",
        {
            "messages": _CHAT,
            "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        },
    ),
    ("/classify", {"features": [[0] * 64], "top_k": 1, "logits": True}),
    (
        "/v2/models/digits/infer",
        {"id": "a", "inputs": [_TENSOR], "outputs": [{"name": "label", "parameters": {}}]},
    ),
]


@pytest.mark.parametrize(("path", "body"), _SOUND_BODIES)
def test_nearly_sound_bodies(keyed, path, body):
    """Schemathesis has no schema for other servers' dialects, and rarely gets past validation."""

    @settings(max_examples=examples(40))
    @given(mutated(body))
    def send(changed):
        check(keyed.http.post(path, content=json.dumps(changed)))

    send()


def test_binary_tensors(keyed):
    shapes = st.sampled_from([[64], [1, 64], [2, 32], [1], []]) | st.lists(
        st.integers(), max_size=4
    )
    strings = b"".join(struct.pack("<I", 1) + b"1" for _ in range(64))
    sized = st.sampled_from([64, 128, 256, 512]).flatmap(
        lambda n: st.binary(min_size=n, max_size=n)
    )

    @settings(max_examples=examples(150))
    @given(
        st.sampled_from(["digits", "cnn"]),
        st.sampled_from(list(DATATYPES)),
        shapes,
        sized | st.just(strings) | damaged(strings),
        st.none() | st.none() | JSON,
    )
    def send(model, datatype, shape, data, size):
        parameters = {"binary_data_size": len(data) if size is None else size}
        tensor = {"name": "x", "datatype": datatype, "shape": shape, "parameters": parameters}
        head = json.dumps({"inputs": [tensor]}).encode()
        headers = {"inference-header-content-length": str(len(head))}
        check(keyed.http.post(f"/v2/models/{model}/infer", content=head + data, headers=headers))

    send()


def _messages(descriptor):
    """The fields of any message of this type, of which a few are set."""

    @st.composite
    def build(draw):
        fields = st.sampled_from(list(descriptor.fields)) if descriptor.fields else st.nothing()
        chosen = draw(st.lists(fields, max_size=4)) if descriptor.fields else []
        return {field.name: draw(_values(field)) for field in chosen}

    return build()


def _values(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(*map(_values, field.message_type.fields), max_size=2)
    bits = {Field.CPPTYPE_INT32: 31, Field.CPPTYPE_INT64: 63}
    unsigned = {Field.CPPTYPE_UINT32: 32, Field.CPPTYPE_UINT64: 64}
    if field.message_type:
        one = _messages(field.message_type)
    elif width := bits.get(field.cpp_type):
        one = st.integers(0, 5) | st.integers(-(2**width), 2**width - 1)
    elif width := unsigned.get(field.cpp_type):
        one = st.integers(0, 5) | st.integers(0, 2**width - 1)
    else:
        one = {
            Field.TYPE_BOOL: st.booleans(),
            Field.TYPE_BYTES: st.binary(max_size=20),
            Field.TYPE_STRING: WORDS | st.text(max_size=10),
        }.get(field.type, st.floats(0, 1) | st.floats(width=32))
    return st.lists(one, max_size=3) if field.is_repeated else one


@pytest.mark.parametrize("rpc", _METHODS, ids=lambda rpc: rpc.name)
def test_grpc_messages(keyed, rpc):
    build = message_factory.GetMessageClass(rpc.input_type)
    method = keyed.channel.unary_stream(f"/{rpc.containing_service.full_name}/{rpc.name}")
    sound = {"prompt": "a", "max_tokens": 2, "model_name": "digits"}
    sound = {name: value for name, value in sound.items() if name in rpc.input_type.fields_by_name}
    encoded = _messages(rpc.input_type).map(
        lambda fields: build(**sound | fields).SerializeToString()
    )

    @settings(max_examples=examples(10 + 4 * len(rpc.input_type.fields)))
    @given(encoded | encoded | encoded.flatmap(damaged))
    def send(message):
        call = method(message, metadata=list(bearer(ALICE).items()))
        with contextlib.suppress(grpc.RpcError):
            list(call)
        assert call.code().name in _ALLOWED_CODES | {"OK"}, call.details()

    send()
