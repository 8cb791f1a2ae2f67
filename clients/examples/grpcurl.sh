#!/bin/sh
# Pipit over gRPC, with grpcurl. The server has reflection, so no .proto file is needed.
# Run it from the repository's root, beside `pipit serve`:
#   clients/examples/grpcurl.sh [HOST:PORT]
set -eu
address=${1:-127.0.0.1:50051}

call() {
    grpcurl -plaintext ${PIPIT_API_KEY:+-H "authorization: Bearer ${PIPIT_API_KEY%%,*}"} \
        -d @ "$address" "pipit.v1.Inference/$1"
}

echo '{"prompt": "Hello, my name is", "max_tokens": 8, "temperature": 0}' | call Generate
echo '{"prompt": "Once upon a time", "max_tokens": 4, "seed": 7}' | call GenerateStream
echo '{"prompt": "Hello world"}' | call Tokenize

# JSON spells bytes in base64.
echo "{\"images\": [\"$(base64 <docs/samples/cat.jpg | tr -d '\n')\"], \"top_k\": 2}" | call Classify
