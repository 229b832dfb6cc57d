"""The HTTP server. It has its own thread and event loop, because reviewing a large job blocks the analyzer's loop."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Collection

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..access import Access
from ..peer_log import RateLimitFilter
from ..socket_owner import client_uid, plain_ip
from .gate import CERTIFIED, UID, Gate

# Past this many connections a request gets 503, and past twice as many a connection is closed unread.
MAX_CONNECTED_READERS = 256
# The time allowed for a request to arrive and be answered. uvicorn would wait forever for a slow sender.
EXCHANGE_TIMEOUT_S = 30.0
_MAX_HEADER_BYTES = 16 << 10

logging.getLogger("uvicorn.error").addFilter(RateLimitFilter())  # it warns of every malformed request


class HttpServer:
    def __init__(self, app: ASGIApp, listener: socket.socket, access: Access, host_names: Collection[str]) -> None:
        config = uvicorn.Config(
            Gate(app, access.readers, host_names),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            limit_concurrency=MAX_CONNECTED_READERS,
            h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
            timeout_graceful_shutdown=1,
        )
        config.load()
        if access.tls is not None:
            config.ssl = access.tls.context
            if access.readers.ca is not None:
                config.ssl.load_verify_locations(cadata=access.readers.ca.decode())
                config.ssl.verify_mode = ssl.CERT_OPTIONAL  # /healthz needs none; `Gate` checks the other routes
                config.ssl.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the CA may be an intermediate
        self._server = uvicorn.Server(config)
        self.thread = threading.Thread(
            target=lambda: asyncio.run(self._server.serve([listener])), name="ccld-http", daemon=True
        )
        self.thread.start()

    def stop(self) -> None:
        self._server.should_exit = True


class _Connection(H11Protocol):
    _deadline: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {CERTIFIED: bool(transport.get_extra_info("peercert")), UID: _reader_uid(transport)}
        timeout_s = EXCHANGE_TIMEOUT_S if len(self.connections) <= 2 * MAX_CONNECTED_READERS else 0
        self._deadline = self.loop.call_later(timeout_s, transport.abort)

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(EXCHANGE_TIMEOUT_S, self.transport.abort)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)


def _reader_uid(transport: asyncio.Transport) -> int | None:
    reader, own = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
    return client_uid(plain_ip(reader[0]), reader[1], plain_ip(own[0]), own[1]) if reader and own else None
