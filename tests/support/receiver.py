"""A webhook's receiver on loopback."""

import contextlib
import http.server
import json
import threading
import types


@contextlib.contextmanager
def receiving(status_for=lambda body, tries: 204, port=0):
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posts.append(types.SimpleNamespace(path=self.path, headers=self.headers, body=body))
            self.send_response(status_for(body, len(posts)))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", posts
        server.shutdown()
