#!/bin/sh
# Pipit over REST, with curl. Run it from the repository's root, beside `pipit serve`:
#   clients/examples/curl.sh [URL]
set -eu
url=${1:-http://127.0.0.1:8000}

call() {
    route=$1
    shift
    curl --silent --show-error --fail-with-body --no-buffer \
        ${PIPIT_API_KEY:+--header "Authorization: Bearer ${PIPIT_API_KEY%%,*}"} "$url/$route" "$@"
    echo
}

call generate -d '{"prompt": "Hello, my name is", "max_tokens": 8, "temperature": 0}'

# Server-sent events: one `data:` line for each piece of the reply.
call generate -d '{"prompt": "Once upon a time", "max_tokens": 4, "seed": 7, "stream": true}'

call tokenize -d '{"prompt": "Hello world"}'

# A picture or a CSV file is the body itself.
call 'classify?top_k=2' --data-binary @docs/samples/cat.jpg
call 'classify?top_k=2' --data-binary @docs/samples/digit.csv
