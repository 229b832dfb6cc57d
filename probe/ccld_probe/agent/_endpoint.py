"""Serves /metrics to one caller at a time.

prometheus_client's server gives each connection a thread and a descriptor, without limit, which the rings need.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from http import HTTPStatus

# For a request to arrive and be answered. Others wait meanwhile, and Prometheus gives up after 10 s.
EXCHANGE_TIMEOUT_S = 2.0
# Between two answers. It bounds the share of the agent's time that callers can take.
REST_S = 0.1
_LARGEST_HEAD_BYTES = 8 << 10
_MOST_WAITING = 16


class Endpoint:
    """Raises OSError if it cannot listen."""

    def __init__(self, host: str, port: int) -> None:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self._listener = socket.create_server(address, family=family, backlog=_MOST_WAITING)
        self.port: int = self._listener.getsockname()[1]
        self._closed = threading.Event()

    def serve(self, text: Callable[[], bytes]) -> None:
        threading.Thread(target=self._accept, args=(text,), name="ccld-metrics", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)  # closing alone would not wake the thread
        self._listener.close()

    def _accept(self, text: Callable[[], bytes]) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(OSError), self._listener.accept()[0] as caller:
                deadline = time.monotonic() + EXCHANGE_TIMEOUT_S
                caller.sendall(_answer(_read_head(caller, deadline), text))
            self._closed.wait(REST_S)


def _read_head(caller: socket.socket, deadline: float) -> bytes:
    """Empty if it is cut short or too long."""
    head = b""
    while b"\r\n\r\n" not in head and b"\n\n" not in head:
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        caller.settimeout(left_s)
        if len(head) >= _LARGEST_HEAD_BYTES or not (more := caller.recv(_LARGEST_HEAD_BYTES - len(head))):
            return b""
        head += more
    return head


def _answer(head: bytes, text: Callable[[], bytes]) -> bytes:
    match head.partition(b"\n")[0].split():
        case [b"GET" | b"HEAD" as method, target, _] if target.partition(b"?")[0] == b"/metrics":
            status, body = HTTPStatus.OK, text()
        case [method, _, _]:
            status, body = HTTPStatus.NOT_FOUND, b"This is ccld's agent. It serves only GET /metrics.\n"
        case _:
            method, status, body = b"", HTTPStatus.BAD_REQUEST, b"That is no HTTP request of up to 8 KiB.\n"
    fields = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return fields.encode() + (b"" if method == b"HEAD" else body)
