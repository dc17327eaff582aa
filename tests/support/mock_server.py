"""A stand-in for a latentd server, whose "image" is the JSON of the request that it got."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self._reply(401, "")
        else:
            self._reply(200, json.dumps({"models": [{"name": self.server.model}]}))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(json.loads(body))
        if self.server.replies:
            self._reply(*self.server.replies.pop(0))
            return
        self.server.before_result()
        result = {"images": [{"data": base64.b64encode(body).decode(), "seed": 1}]}
        self._reply(200, f"event: result\ndata: {json.dumps(result)}\n\n")

    def _reply(self, status, text, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Type": "text/event-stream"} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


class MockServer(ThreadingHTTPServer):
    def reset(self):
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = None
        self.model = "first"
        self.requests = []
        self.replies = []  # each (status, text, headers), sent in place of the next result
        self.before_result = lambda: None


@contextmanager
def mock_server():
    with MockServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
