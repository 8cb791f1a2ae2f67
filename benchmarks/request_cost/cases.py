"""The requests, each as a function of the size of one field."""

import base64
import gzip
import io
import json
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.request_cost import uploads
from pipit_proto.kserve.open_inference_pb2 import ModelInferRequest
from pipit_proto.v1 import inference_pb2 as pb

MIB = 1 << 20
_ONE = {"max_tokens": 1}
_PROSE = "The pipit is a small, slim bird; 40 kinds of it live on 6 continents.\n"
_BIRD = "\N{BIRD}"


class Request(NamedTuple):
    path: str
    body: bytes
    headers: dict[str, str] = {}
    linger: float = 0  # seconds to go on watching, for work that outlives its request

    @property
    def is_rpc(self) -> bool:
        return self.path.startswith(("/pipit.v1.", "/inference."))


class Case(NamedTuple):
    name: str
    make: Callable[[int], Request]
    usual: int
    limit: int  # or as near to it as is useful
    over: int | None = None
    within_limit: tuple[str, ...] = ("served",)
    picture_mb: Callable[[int], float] = lambda size: 0

    @property
    def sizes(self) -> list[int]:
        return sorted(
            {self.usual, min(10 * self.usual, self.limit), self.limit, self.over or self.limit}
        )

    def verdicts(self, size: int) -> tuple[str, ...]:
        return ("refused",) if size > self.limit else self.within_limit


CASES: list[Case] = []
_REFUSED, _EITHER = ("refused",), ("served", "refused")


def case(name: str, sizes: tuple[int, ...], make: Callable[[int], Request], **options: Any) -> None:
    CASES.append(Case(name, make, *sizes, **options))


def post(path: str, **fields: Any) -> Request:
    return Request(path, json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode())


def generate(model: str = "gpt2", **fields: Any) -> Request:
    return post("/generate", model=model, **_ONE | fields)


def listed(path: str, form: bytes, item: bytes, count: int) -> Request:
    """JSON with one list of equal items."""
    return Request(path, form % b",".join([item] * count))


def rpc(method: str, message: Any) -> Request:
    body = message if isinstance(message, bytes) else message.SerializeToString()
    return Request(f"/pipit.v1.Inference/{method}", body)


def prose(characters: int) -> str:
    return (_PROSE * (characters // len(_PROSE) + 1))[:characters]


def chat(turns: int, content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}] * turns


# Text


def tokenize(text: str, model: str = "smol", **fields: Any) -> Request:
    return post("/tokenize", model=model, prompt=text, **fields)


def near_stops(tokens: int) -> Request:
    stops = [" a" * 500 + str(number) for number in range(64)]
    return generate(prompt="a", max_tokens=tokens, stop=stops, logit_bias={"257": 100})


def scored(prompts: int) -> Request:
    """As lm-eval asks, but with every rival."""
    ids = [list(range(first, first + 1000)) for first in range(prompts)]
    return post("/v1/completions", model="gpt2", prompt=ids, max_tokens=0, echo=True, logprobs=20)


def copies(count: int) -> Request:
    ids, fields = list(range(1000, 2000)), {"model": "gpt2", "n": min(count, 128), **_ONE}
    biases, prompts = dict.fromkeys(ids, 1), [ids] * max(count // 128, 1)
    return post("/v1/completions", prompt=prompts, logit_bias=biases, stop_token_ids=ids, **fields)


def with_logprobs(tokens: int) -> dict[str, Any]:
    return {
        "model": "gpt2",
        "prompt": "a",
        "max_tokens": tokens,
        "logprobs": 20,
        "ignore_eos": True,
    }


def chat_logprobs(tokens: int) -> Request:
    fields = {"max_tokens": tokens, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    return post("/v1/chat/completions", messages=chat(1, "Hi"), **fields)


def tgi_details(tokens: int) -> Request:
    parameters = {"max_new_tokens": tokens, "decoder_input_details": True, "top_n_tokens": 20}
    return post("/generate?model=gpt2", inputs="a " * tokens, parameters=parameters)


_TEXT = (2000, 2_000_000, 2_000_001)
case(
    "prompt-digits",
    (10_000, 2_000_000),
    lambda n: generate("smol", prompt="1" * n),
    within_limit=_REFUSED,
)
case("prompt-truncated", _TEXT, lambda n: generate(prompt=prose(n), truncate=True))
case("prompt-ids", (100, 1_000_000, 1_000_001), lambda n: generate(prompt=[300] * n, truncate=True))
case("prompts", (8, 1024, 1025), lambda n: generate(prompts=[prose(200)] * n))
case("messages", (10, 10_000, 10_001), lambda n: post("/tokenize", messages=chat(n, prose(100))))
case(
    "messages-specials",
    (100, 200_000),
    lambda n: post("/tokenize", messages=chat(1, "<|im_end|>" * n)),
)
case(
    "messages-near-specials",
    (100, 2_000_000),
    lambda n: generate("smol", messages=chat(2, "<" * n)),
    within_limit=_EITHER,
)
case(
    "message-parts",
    (10, 240_000, 260_000),
    lambda n: post(
        "/v1/chat/completions", messages=[{"role": "user", "content": [{"text": ""}] * n}], **_ONE
    ),
    within_limit=_EITHER,
)
case("tokenize-digits", _TEXT, lambda n: tokenize("1" * n))
case("tokenize-one-word", (2000, 2_000_000), lambda n: tokenize("a" * n))
case("tokenize-one-word-gpt2", (2000, 2_000_000), lambda n: tokenize("a" * n, "gpt2"))
case("tokenize-spaces", (2000, 1 << 20, 2_000_000), lambda n: tokenize(" " * n))
case("tokenize-emoji", (1000, 1_000_000), lambda n: tokenize(_BIRD * n, "gpt2"))
case("pieces-emoji", (1000, 333_333, 1_000_000), lambda n: tokenize(_BIRD * n, "gpt2", pieces=True))
case("detokenize", (1000, 1_000_000, 1_000_001), lambda n: post("/detokenize", tokens=[300] * n))
case(
    "detokenize-longest", (1000, 62_500, 600_000), lambda n: post("/detokenize", tokens=[35496] * n)
)
case("stop-near-misses", (100, 1000), near_stops)
case(
    "logit-bias-wrong",
    (100, 50_000, 300_000),
    lambda n: generate(prompt="a", logit_bias={f"x{i}": "" for i in range(n)}),
    within_limit=_REFUSED,
)
case(
    "allowed-texts", (10, 20_000, 900_000), lambda n: generate(prompt="a", allowed_texts=["a"] * n)
)
case(
    "ignored-field",
    (1000, 240_000, 1_300_000),
    lambda n: listed("/v1/completions", b'{"prompt":"a","x":[%b]}', b"[]", n),
)
case(
    "ignored-strings",
    (1000, 1_490_000, 6_000_000),
    lambda n: listed("/", b'{"inputs":"a","parameters":{"max_new_tokens":1},"x":[%b]}', b'"ab"', n),
)
case(
    "long-string",
    (10_000, 33_000_000),
    lambda n: post("/", inputs=_BIRD + "a " * (n // 2)),
    within_limit=_REFUSED,
)
case("copies", (10, 1024), copies)
case("echo-logprobs", (1, 64, 240), scored)
case("chat-logprobs", (50, 2000), chat_logprobs)
case("stream-logprobs", (100, 1000), lambda n: generate(**with_logprobs(n), stream=True))
case("tgi-details", (50, 500), tgi_details)
case("tgi-tokenize", (2000, 2_000_000), lambda n: post("/tokenize", model="gpt2", inputs=prose(n)))

case(
    "grpc-prompt",
    (10_000, 2_000_000, 60_000_000),
    lambda n: rpc("Generate", pb.GenerateRequest(prompt="1" * n)),
    within_limit=_REFUSED,
)
case(
    "grpc-ids",
    (1000, 1_000_000, 60_000_000),
    lambda n: rpc("Detokenize", b"\x12" + _varint(n) + b"\x01" * n),
)
case(
    "grpc-messages",
    (10, 10_000, 30_000_000),
    lambda n: rpc("Tokenize", b"\x1a\x06\x0a\x04user" * n if n <= 10_000 else b"\x1a\x00" * n),
)
case(
    "grpc-stops",
    (4, 64, 15_000_000),
    lambda n: rpc("Generate", b"\x12\x01a" + b"\x9a\x01\x01b" * n),
)
case(
    "grpc-schema",
    (100, 20_000, 5_000_000),
    lambda n: rpc(
        "Generate",
        pb.GenerateRequest(prompt="a", json_schema='{"examples":[' + "[]," * n + "0]}", **_ONE),
    ),
)
case(
    "grpc-pieces",
    (1000, 1_000_000, 2_000_000),
    lambda n: rpc("Tokenize", pb.TokenizeRequest(model="smol", prompt="1" * n, pieces=True)),
)
case(
    "grpc-logprobs", (100, 1000), lambda n: rpc("Generate", pb.GenerateRequest(**with_logprobs(n)))
)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


# Grammars


def chained(count: int) -> Request:
    definitions = {
        f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(count)
    }
    schema = {"$defs": definitions | {f"d{count}": {"type": "null"}}, "$ref": "#/$defs/d0"}
    return generate(prompt="a", json_schema=schema)


def optional_letters(count: int) -> Request:
    return generate(prompt="a", regex="a?" * count, timeout=1)._replace(linger=2 * (count > 1000))


case("grammar-regex", (1000, 100_000), optional_letters, within_limit=(*_EITHER, "late"))
case("grammar-definitions", (20, 2000), chained, within_limit=_EITHER)


# Tables


def rows(item: bytes, count: int, model: str = "digits", top_k: int = 5) -> Request:
    return listed(f"/classify?model={model}&top_k={top_k}", b'{"features":[%b]}', item, count)


def table(data: bytes, query: str = "model=digits") -> Request:
    return Request(f"/classify?{query}", data)


def measurements(count: int) -> bytes:
    """Cells that nearly all differ, and of which some need the others to settle their mark."""
    values = np.random.default_rng(0).uniform(0, 16, (min(count, 1000), 64)).round(3)
    text = "".join(",".join(map(str, row)) + "\n" for row in values.tolist())
    return text.encode() * max(count // 1000, 1)


def cell(text: str) -> Request:
    return post("/classify?model=digits", features=[text, *[0] * 63])


def form(content: bytes, count: int = 1) -> Request:
    part = b'--b\r\ncontent-disposition: form-data; name="f"; filename="f"\r\n\r\n%b\r\n' % content
    headers = {"content-type": "multipart/form-data; boundary=b"}
    return Request("/classify?model=digits", part * count + b"--b--\r\n", headers)


def compressed(size: int) -> Request:
    body = gzip.compress(rows(_ROW, 1).body.ljust(size), 1)
    return Request("/classify", body, {"content-encoding": "gzip"})


def rpc_rows(row: pb.Row, count: int) -> Request:
    return rpc("Classify", pb.ClassifyRequest(features=[row]).SerializeToString() * count)


_LINE = b",".join([b"1.5"] * 64)
_ROW = b"[%b]" % _LINE
_NAMED = dict.fromkeys(uploads.COLUMNS, 1)
_ROWS = (100, 100_000, 100_001)
case("rows", _ROWS, lambda n: rows(_ROW, n))
case("rows-named", (100, 30_000), lambda n: rows(json.dumps(_NAMED).encode(), n))
case("rows-empty", (100, 100_000, 11_000_000), lambda n: rows(b"[]", n), within_limit=_REFUSED)
case("rows-one-wide", (100, 8_000_000), lambda n: rows(b"1.5", n), within_limit=_REFUSED)
case("rows-many-labels", (100, 25_000), lambda n: rows(b'["7"]', n, "wide", top_k=1))
case("rows-top-k", (10, 999, 100_000), lambda n: rows(b'["7"]', n, "wide", top_k=1000))
case(
    "cell-digits", (2000, 131_000, 30_000_000), lambda n: cell("1" * n + "x"), within_limit=_REFUSED
)
case(
    "cell-accents",
    (100, 65_000),
    lambda n: cell("a" + "\u0301" * n + "\u0316" * n),
    within_limit=_REFUSED,
)
case("csv", (1000, 40_000), lambda n: table(measurements(n)))
case("csv-one-column", (1000, 10_000, 1_600_000), lambda n: table(b"7\n" * n, "model=wide&top_k=1"))
case(
    "csv-one-line",
    (1000, 1_900_000, 33_000_000),
    lambda n: table(b"ab," * (n // 3)),
    within_limit=_REFUSED,
)
case("csv-empty-lines", (1000, 1_100_000, 33_000_000), lambda n: table(b"\n" * n + _LINE))
case(
    "csv-timeout",
    (3000, 70_000),
    lambda n: table(measurements(n), "model=digits&timeout=0.1")._replace(linger=0.5),
    within_limit=("served", "late"),
)
case("form-files", (10, 1000, 100_000), lambda n: form(_LINE, n))
case(
    "form-near-boundaries",
    (1000, 1_000_000),
    lambda n: form(b"\r\n--bx" * n),
    within_limit=_REFUSED,
)
case("gzip", (10_000, 32 * MIB, 200 * MIB), compressed)
case("grpc-rows", _ROWS, lambda n: rpc_rows(pb.Row(numbers=[1.5] * 64), n))
case(
    "grpc-rows-named",
    (100, 20_000),
    lambda n: rpc_rows(pb.Row(cells={name: {"number": 1} for name in uploads.COLUMNS}), n),
)
case(
    "grpc-rows-empty",
    (100, 100_000, 30_000_000),
    lambda n: rpc_rows(pb.Row(), n),
    within_limit=_REFUSED,
)


# Workbooks and Parquet files


def rpc_table(data: bytes) -> Request:
    return rpc("Classify", pb.ClassifyRequest(model="digits", csv=data))


def abandoned(cells: int) -> Request:
    request = table(uploads.empty_cells(cells), "model=digits&timeout=0.5")
    return request._replace(linger=2)


case("xlsx", (20, 10_000, 70_000), lambda n: table(uploads.workbook(n)))
case("xlsx-empty-cells", (1000, 10_000, 15_000_000), lambda n: table(uploads.empty_cells(n)))
case("xlsx-empty-rows", (1000, 1_000_000, 5_000_000), lambda n: table(uploads.empty_rows(n)))
case("xlsx-styles", (1000, 10_000, 6_000_000), lambda n: table(uploads.many_styles(n)))
case("xlsx-timeout", (15_000_000,) * 2, abandoned, within_limit=("late", "refused"))
case("parquet", (20, 100_000, 100_001), lambda n: table(uploads.parquet_file(n)))
case("parquet-wide-values", (10, 10_000, 300_000), lambda n: table(uploads.wide_values(n)))
case("form-workbooks", (2, 200), lambda n: form(uploads.workbook(1), n))
case("grpc-xlsx", (1000, 10_000, 15_000_000), lambda n: rpc_table(uploads.empty_cells(n)))
case("grpc-parquet", (10, 10_000, 300_000), lambda n: rpc_table(uploads.wide_values(n)))


# Pictures


def picture(side: int, mode: str = "RGBA", kind: str = "PNG", **options: Any) -> bytes:
    Image.new(mode, (side, side)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def large(
    name: str, mode: str, kind: str, *, side: int = 8000, pixel_bytes: int = 4, **options: Any
) -> None:
    """Its size is the length of a side. Pillow needs `pixel_bytes` to decode a pixel."""

    def make(side: int) -> Request:
        return Request("/classify", picture(side, mode, kind, **options))

    case(name, (250, side), make, picture_mb=lambda side: pixel_bytes * side * side / 1e6)


_TURNED = Image.Exif()
_TURNED[0x0112] = 6
large("png-rgba", "RGBA", "PNG", compress_level=1)
large("jpeg-turned", "RGB", "JPEG", exif=_TURNED)
large("jpeg-progressive", "RGB", "JPEG", progressive=True)
large("tiff", "RGBA", "TIFF", compression="tiff_adobe_deflate")
large("gif", "P", "GIF")
large("avif", "RGB", "AVIF", pixel_bytes=9, speed=10)
large("webp", "RGB", "WEBP", side=7100, pixel_bytes=16, method=0)
case(
    "jpeg-scans",
    (10, 100_000),
    lambda n: Request("/classify?timeout=1", uploads.repeated_scans(n), linger=1),
    within_limit=("served", "late"),
)
case("icon-scans", (10, 500), lambda n: Request("/classify", uploads.repeated_scans(n, side=256)))
case(
    "pictures",
    (2, 256, 257),
    lambda n: post("/classify", images=[base64.b64encode(picture(8)).decode()] * n),
)
case(
    "base64-wrapped",
    (1000, 10_000_000),
    lambda n: post("/classify", images=["A\n" * n]),
    within_limit=_REFUSED,
)
case(
    "grpc-picture",
    (500, 4500),
    lambda n: rpc("Classify", pb.ClassifyRequest(images=[picture(n, "RGB", "BMP")])),
    picture_mb=lambda side: 4 * side * side / 1e6,
)


# KServe


def tensor(datatype: str, count: int, item: bytes, model: str = "digits") -> Request:
    shape = json.dumps([count, 64] if model == "digits" else [count])
    form = '{"inputs":[{"name":"x","datatype":"%s","shape":%s,"data":[%%b]}]}' % (datatype, shape)  # noqa: UP031
    return listed(f"/v2/models/{model}/infer", form.encode(), item, count)


def raw_tensor(model: str, datatype: str, shape: list[int], data: bytes) -> Request:
    tensor = {"name": "x", "datatype": datatype, "shape": shape}
    head = json.dumps(
        {"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]}
    ).encode()
    headers = {"inference-header-content-length": str(len(head))}
    return Request(f"/v2/models/{model}/infer", head + data, headers)


def infer_rpc(
    model: str, datatype: str, shape: list[int], raw: bytes = b"", **contents: Any
) -> Request:
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    message = ModelInferRequest(
        model_name=model, inputs=[tensor], raw_input_contents=[raw] if raw else []
    )
    return Request("/inference.GRPCInferenceService/ModelInfer", message.SerializeToString())


_PIXELS = 3 * 224 * 224
case("v2-rows", _ROWS, lambda n: tensor("FP32", n, _LINE))
case("v2-strings", (100, 31_250, 100_000), lambda n: tensor("BYTES", n, b",".join([b'"10"'] * 64)))
case(
    "v2-mixed",
    (100, 100_000),
    lambda n: tensor("FP32", 1, b'"%b"' % (b"a" * n) + b",1" * n),
    within_limit=_REFUSED,
)
case(
    "v2-raw-strings",
    (10, 200, 5_000_000),
    lambda n: raw_tensor("wide", "BYTES", [n], (struct.pack("<I", 2) + b"10") * n),
    within_limit=_EITHER,
)
case(
    "v2-raw-pixels",
    (1, 220),
    lambda n: raw_tensor("pictures", "UINT8", [n, 3, 224, 224], bytes(n * _PIXELS)),
)
case(
    "v2-inputs",
    (64, 50_000, 100_000),
    lambda n: post(
        "/v2/models/digits/infer",
        inputs=[{"name": str(i), "datatype": "FP32", "shape": [1], "data": [1]} for i in range(n)],
    ),
    within_limit=_REFUSED,
)
case(
    "grpc-v2-integers",
    (100, 62_000, 200_000),
    lambda n: infer_rpc("digits", "INT64", [n, 64], int64_contents=[1] * (64 * n)),
)
case("grpc-v2-scores", (10, 5000, 100_000), lambda n: infer_rpc("wide", "INT32", [n], bytes(4 * n)))
case(
    "grpc-v2-pixels",
    (1, 110),
    lambda n: infer_rpc("pictures", "FP32", [n, 3, 224, 224], bytes(4 * n * _PIXELS)),
)

# Tools


def tools(count: int, **schema: Any) -> Request:
    listed = [{"function": {"name": f"f{n}", "parameters": schema}} for n in range(count)]
    return generate("smol", messages=chat(1, "Hi"), tools=listed, truncate=True)


def past_calls(count: int, arguments: str) -> Request:
    calls = [
        {"function": {"name": f"f{n}", "arguments": arguments}} for n in range(min(count, 500))
    ]
    turns = [{"role": "assistant", "tool_calls": calls}] * max(count // 500, 1)
    return generate("smol", messages=turns, truncate=True)


def near_names(size: int) -> Request:
    """A text that nearly spells a past call's name at every place."""
    calls = [{"function": {"name": name, "arguments": "{}"}} for name in ("a" * 127 + "b", "f")]
    turns = [*chat(2, "a" * (size // 2)), {"role": "assistant", "tool_calls": calls}]
    return generate("smol", messages=turns)


case("tools", (8, 512, 50_000), lambda n: tools(n, properties={"a": {"type": "string"}}))
case(
    "tool-schema",
    (10, 60_000, 1_000_000),
    lambda n: tools(1, properties={"a": {"enum": [0] * n}}),
    within_limit=_EITHER,
)
case("past-calls", (10, 80_000), lambda n: past_calls(n, "{}"))
case("past-calls-cut", (10, 80_000), lambda n: past_calls(n, "{"), within_limit=_EITHER)
case("past-call-near-names", (100, 3_900_000), near_names, within_limit=_EITHER)
case(
    "past-arguments",
    (10, 600_000),
    lambda n: past_calls(1, '{"a":[%s0]}' % ("[]," * n)),
    within_limit=_EITHER,
)
case(
    "messages-blocks",
    (10, 150_000),
    lambda n: post(
        "/v1/messages/count_tokens", messages=chat(1, [{"type": "text", "text": ""}] * n)
    ),
)
case(
    "responses-items",
    (10, 10_000, 100_000),
    lambda n: post("/v1/responses", input=chat(n, "a"), max_output_tokens=1),
    within_limit=_EITHER,
)
case(
    "responses-namespace",
    (10, 512, 50_000),
    lambda n: post(
        "/v1/responses",
        input="Hi",
        max_output_tokens=1,
        tools=[
            {
                "type": "namespace",
                "name": "space",
                "description": prose(100_000),
                "tools": [{"type": "custom", "name": f"f{at}"} for at in range(n)],
            }
        ],
    ),
    within_limit=_EITHER,
)

# Encoders

_TEXTS, _CHARACTERS = (32, 10_000, 1_000_000), (1000, 2_000_000, 4_000_000)
case("embed-texts", _TEXTS, lambda n: post("/embed", inputs=["a b"] * n))
case(
    "embed-passages",
    (32, 10_000),
    lambda n: post("/v1/embeddings", input=[prose(3000)] * n, truncate=True),
)
case("cohere-embed", (1, 15), lambda n: post("/v2/embed", texts=[prose(2_000_000)] * n))
case("embed-text", _CHARACTERS, lambda n: post("/embed", inputs=prose(n), truncate=True))
case(
    "embed-left",
    _CHARACTERS,
    lambda n: post("/embed", inputs=prose(n), truncate=True, truncation_direction="left"),
)
case(
    "embed-word",
    _CHARACTERS,
    lambda n: post("/embed", inputs="a" * n, truncate=True),
    within_limit=_EITHER,
)
case("embed-marks", _CHARACTERS, lambda n: post("/embed", inputs="!" * n, truncate=True))
case(
    "rerank-query",
    _CHARACTERS,
    lambda n: post("/rerank", query=prose(n), texts=["a"] * 10_000, truncate=True),
)
case(
    "rerank-echo",
    (1, 15),
    lambda n: post(
        "/v1/rerank", query="a", documents=[prose(2_000_000)] * n, return_documents=True
    ),
)
case("predict-pairs", _TEXTS, lambda n: post("/predict", inputs=[["a", "b"]] * n))
case(
    "embed-refused",
    (2_000_000,) * 2,
    lambda n: post("/embed", inputs=prose(n)),
    within_limit=_REFUSED,
)
case("tokenize-encoder", (2000, 2_000_000), lambda n: tokenize("!" * n, "embedder"))
case(
    "tei-tokenize",
    (2000, 1_000_000, 2_000_000),
    lambda n: post("/tokenize", model="embedder", inputs="!" * n),
    within_limit=_EITHER,
)
case(
    "tei-tokenize-texts", _TEXTS, lambda n: post("/tokenize", model="embedder", inputs=["a b"] * n)
)
case(
    "detokenize-encoder",
    (100, 1_000_000),
    lambda n: post("/detokenize", model="embedder", tokens=[300] * n),
    within_limit=_EITHER,
)
case("grpc-embed", _TEXTS, lambda n: rpc("Embed", pb.EmbedRequest(texts=["a b"] * n)))

# What the first request of each kind sets up is not its own cost.
WARM_UP = [
    generate(prompt=prose(2000), regex="a"),
    generate("smol", messages=chat(1, "Hi"), parse_special=False),
    generate("smol", prompt="a", regex="a"),
    post("/classify", images=[base64.b64encode(picture(8)).decode()] * 16),
    tokenize("a", parse_special=False),
    scored(1),
    post("/embed", inputs=[prose(1000)] * 8, truncate=True),
    table(_LINE),
    rpc_rows(pb.Row(numbers=[1] * 64), 1),
]
# A request may end an idle reader's process, whose memory would then be credited to later requests.
WARM_READERS = [
    Request("/classify", picture(300)),
    table(uploads.workbook(1)),
    table(uploads.parquet_file(1)),
]
