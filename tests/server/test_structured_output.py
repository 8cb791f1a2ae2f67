"""Schemas, patterns and choices."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import jsonschema
import pytest

from pipit_model.sampling import SamplingParams
from pipit_model.tokenizer import Tokenizer
from pipit_server.engine.grammars import GrammarCompiler, GrammarGate
from pipit_server.engine.requests import Grammar, Request
from tests.support.engines import Outputs, open_engine
from tests.support.servers import TRANSPORTS, Refused

WORD = {"type": "string", "maxLength": 8}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}


def record(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False} | {
        "required": list(properties)
    }


SCHEMAS = [
    record(name=WORD, age=AGE),
    {"type": "array", "items": WORD, "minItems": 1, "maxItems": 3},
    {"enum": ["r\u00f6d", "gr\u00f6n", 3, None]},
    record(ok={"type": "boolean"}, note={"anyOf": [WORD, {"type": "null"}]}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(a={"$ref": "#/$defs/pet"}) | {"$defs": {"pet": record(kind={"const": "bird"}, age=AGE)}},
    {"type": "array", "prefixItems": [AGE, WORD], "items": False, "minItems": 2},
    record(x=AGE, y=AGE) | {"required": ["y"]},
    {"type": "array", "items": {"type": "array", "items": AGE, "maxItems": 2}, "maxItems": 2},
]


@pytest.mark.parametrize("number", range(len(SCHEMAS)))
def test_200_sampled_replies_from_gpt2_stop_and_validate(server, number):
    prompts = [f"Record {n} as JSON:" for n in range(20)]
    how = {"json_schema": SCHEMAS[number], "max_tokens": 200, "seed": number}
    for reply in server.generate(prompts=prompts, **how)["results"]:
        assert reply["finish_reason"] == "stop"
        jsonschema.validate(json.loads(reply["text"]), SCHEMAS[number])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_each_kind_on_each_transport(server, transport):
    def text(**constraint):
        reply = server.generate(transport, model="tiny", prompt="a", seed=1, **constraint)
        assert reply["finish_reason"] == "stop"
        return reply["text"]

    assert re.fullmatch(r"\d{3}/[a-f]{2}", text(regex=r"[0-9]{3}/[a-f]{2}"))
    jsonschema.validate(json.loads(text(json_schema=SCHEMAS[0])), SCHEMAS[0])
    for only in ('a.*"b\\/\n', "\U0001f426 |", "<|endoftext|>"):
        assert text(allowed_texts=[only]) == only


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("regex", "([", "unclosed"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ("json_schema", {"$ref": "file:///schema.json"}, "schema.json"),
        ("allowed_texts", ["x" * 1000] * 300, "the limit is 262,144"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_grammar_gets_a_400_that_says_why(server, transport, field, value, cause):
    with pytest.raises(Refused, match=f"(?s)invalid_request: `{field}`.*{cause}") as raised:
        server.generate(transport, model="tiny", prompt="a", **{field: value})
    assert raised.value.status != 200


def test_steps_go_on_while_a_grammar_compiles_and_then_share_a_batch(tiny_folder):
    may_compile, compiled = threading.Event(), threading.Event()

    class SlowCompiler(GrammarCompiler):
        def compile(self, grammar):
            may_compile.wait()
            return super().compile(grammar)

    compiler = SlowCompiler(lambda: Tokenizer(tiny_folder), frozenset({50256}))
    gate, outputs = GrammarGate(open_engine(tiny_folder), compiler, compiled.set), Outputs()
    free = Request(1, [5], 20, SamplingParams(seed=3))
    gate.add(
        Request(0, [5], 20, stop_token_ids=frozenset({50256}), grammar=Grammar("regex", "a{9}"))
    )
    gate.add(free)
    for _ in range(5):
        outputs.record(gate.step())
    assert (len(outputs[1].token_ids), outputs[0].token_ids) == (5, [])
    may_compile.set()
    compiled.wait()
    outputs.record(report := gate.step())
    assert report.batch_size == 2
    gate.add(Request(2, [5], 20, free.sampling))
    while gate.has_work:
        outputs.record(gate.step())
    assert (outputs[0].finish, outputs[1].token_ids) == ("stop", outputs[2].token_ids)


def test_the_vocabulary_is_indexed_once_and_only_for_a_grammar(tiny_folder):
    open_tokenizer = Mock(return_value=Tokenizer(tiny_folder))
    compiler = GrammarCompiler(open_tokenizer, frozenset({50256}))
    open_tokenizer.assert_not_called()
    with ThreadPoolExecutor(2) as threads:
        matchers = list(threads.map(compiler.compile, [Grammar("regex", "a+")] * 2))
    open_tokenizer.assert_called_once()
    assert [matcher.fault for matcher in matchers] == ["", ""]
