"""The agent's HTTP server for /metrics, which answers one client at a time.

prometheus_client's own server would let clients use up the threads and file descriptors that the rings need.
"""

import contextlib
import io
import socket
import threading
import time
from collections.abc import Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

# For a whole request to arrive. Other clients wait meanwhile, and Prometheus gives up after 10 s.
REQUEST_TIMEOUT_S = 2.0
# The pause after each client and the size of a request limit how much of the agent's time clients can take.
_PAUSE_S, _MAX_REQUEST_BYTES = 0.1, 8 << 10


class Endpoint(WSGIServer):
    def __init__(self, host: str, port: int) -> None:
        """Listen on an IPv4 or IPv6 address, or raise OSError."""
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # WSGIServer's own socket is IPv4 only, and binding it makes a reverse DNS query, which can hang.
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = socket.create_server(address, family=family, backlog=16)
        self.port: int = self.socket.getsockname()[1]
        self.server_name, self.server_port = host, self.port
        self.setup_environ()
        self._closed = threading.Event()

    def serve(self, metrics: WSGIApplication) -> None:
        def route(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            if request["REQUEST_METHOD"] in ("GET", "HEAD") and request["PATH_INFO"] == "/metrics":
                return metrics(request | {"REQUEST_METHOD": "GET"}, start_response)  # it would refuse HEAD
            start_response("404 Not Found", [("Content-Type", "text/plain")])
            return [b"This is ccld's agent. It serves only GET /metrics.\n"]

        self.set_app(route)
        threading.Thread(target=self._run, name="ccld-metrics", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self.socket.shutdown(socket.SHUT_RDWR)  # closing alone would not wake the thread
        self.socket.close()

    def _run(self) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(Exception):  # no client may end this thread, or fill the log
                client, address = self.socket.accept()
                with client:
                    self.finish_request(client, address)
            self._closed.wait(_PAUSE_S)


class _Handler(WSGIRequestHandler):
    default_request_version = "HTTP/1.0"  # so that the answer to a malformed request has a status line

    def handle(self) -> None:
        """Answer one request under one deadline. With a timeout for each read, a slow client could stay for ever."""
        deadline, request = time.monotonic() + REQUEST_TIMEOUT_S, b""
        while b"\r\n\r\n" not in request and b"\n\n" not in request:
            self.connection.settimeout(max(deadline - time.monotonic(), 0))
            room = _MAX_REQUEST_BYTES - len(request)
            if not (room and (more := self.connection.recv(room))):
                request = b"incomplete\n"  # which gets status 400
                break
            request += more
        self.rfile.close()
        self.rfile, self.wfile = io.BytesIO(request), (output := io.BytesIO())
        super().handle()
        # wsgiref writes a body even in answer to HEAD.
        head, blank_line, body = output.getvalue().partition(b"\r\n\r\n")
        self.connection.sendall(head + blank_line + (b"" if request.startswith(b"HEAD ") else body))

    def get_stderr(self) -> io.StringIO:
        return io.StringIO()

    def log_message(self, format: str, *args: Any) -> None:
        pass
