"""Pipit over gRPC, with nothing but the generated stub.

Run it from the repository's root, beside `pipit serve`:
    python clients/examples/grpc_stub.py [HOST:PORT]
"""

import os
import sys
from pathlib import Path

import grpc

from pipit_proto.v1 import inference_pb2 as pb
from pipit_proto.v1.inference_pb2_grpc import InferenceStub

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
key = os.environ.get("PIPIT_API_KEY", "").partition(",")[0]
metadata = (("authorization", f"Bearer {key}"),) if key else ()

with grpc.insecure_channel(address) as channel:
    stub = InferenceStub(channel)

    request = pb.GenerateStreamRequest(prompt="Hello, my name is", max_tokens=8, temperature=0)
    for delta in stub.GenerateStream(request, metadata=metadata):
        print(delta.text, end="", flush=True)
    print()

    print(stub.Tokenize(pb.TokenizeRequest(prompt="Hello world"), metadata=metadata).tokens)

    picture = Path("docs/samples/cat.jpg").read_bytes()
    [result] = stub.Classify(pb.ClassifyRequest(images=[picture]), metadata=metadata).results
    print(f"{result.label}: {result.score:.2f}")
