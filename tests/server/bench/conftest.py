import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(self)
        # The first request of a run is the warm-up, which the tests leave alone.
        is_warm_up = len(self.server.seen) == 1
        (Exchange.complete if is_warm_up else self.server.answer)(self)

    def complete(self):
        self.begin()
        self.tokens(self.body["max_tokens"])
        self.end(self.body["max_tokens"])

    def begin(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def event(self, **fields):
        self.chunk(f"data: {json.dumps(fields)}\n\n")

    def tokens(self, count):
        for _ in range(count):
            piece = {"text": " a"} if "prompt" in self.body else {"delta": {"content": " a"}}
            self.event(choices=[piece])

    def end(self, produced):
        usage = {"prompt_tokens": len(self.body.get("prompt", "")), "completion_tokens": produced}
        self.event(choices=[], usage=usage)
        self.chunk("data: [DONE]\n\n")
        self.chunk("")

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


class MockServer(ThreadingHTTPServer):
    """Streams what is asked for, unless a test sets `answer`."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen = []
        self.answer = Exchange.complete

    @property
    def bodies(self):
        return [exchange.body for exchange in self.seen[1:]]


@pytest.fixture
def server():
    with MockServer() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()
