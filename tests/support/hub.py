"""As much of the model hub as its client needs, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}


@contextmanager
def mock_hub(repositories):
    """Gives its URL, and the list of the paths that have been downloaded."""
    pages, fetched = {}, []
    for repo, files in repositories.items():
        entries = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()]
        pages[f"/api/models/{repo}/tree/main"] = json.dumps(entries).encode()
        pages |= {f"/{repo}/resolve/main/{name}": body for name, body in files.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = pages.get(self.path.partition("?")[0])
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("X-Repo-Commit", "c" * 40)
            self.end_headers()
            return body or b""

        def do_GET(self):
            fetched.append(self.path)
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", fetched
        server.shutdown()
