"""Starts and stops the analyzer. gRPC and the main loop share one thread and event loop, and HTTP has another."""

import asyncio
import concurrent.futures
import math
import resource
import select
import socket
import threading
import time
import urllib.parse
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import grpc

from ..access import OPEN, Access
from ..actions.action import Action
from ..actions.dispatcher import Dispatcher
from ..socket_owner import Ip, plain_ip
from ..store.store import Store
from .analyzer import Analyzer
from .grpc_service import MAX_CALLS, GrpcService, server_options
from .load import IdleSelector
from .main_loop import FLUSH_S, review_until, shut_down

if TYPE_CHECKING:
    from ..web.listener import HttpServer

# One for each agent and each watcher, plus some so that callers past the limits can be told why they are refused.
MAX_CONNECTIONS = 2 * MAX_CALLS + 1024
# File descriptors that agents cannot use up, kept for HTTP and the database.
_SPARE_DESCRIPTORS = 1024


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class CannotListen(Exception):
    pass


def room_for_connections() -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2))


class Server:
    """A running analyzer, which serves until it is closed. Port 0 takes a free port, and no address means no HTTP.

    A `private` server is the one inside a `ccld run`, which advises only its own user.
    """

    def __init__(
        self,
        grpc_address: Address,
        http_address: Address | None,
        store: Store,
        keep_days: float = 30,
        access: Access = OPEN,
        *,
        actions: Sequence[Action] = (),
        public_url: str | None = None,
        private: bool = False,
    ) -> None:
        if private:  # the readers' token is printed in the job's log, which other users can often read
            access = replace(access, readers=replace(access.readers, own_user_only=True))
        self._access, self._private, self._host_names = access, private, _host_names(http_address, public_url)
        check_free(grpc_address)  # gRPC would log a page of its own, and not say why it failed
        self._listener = _listen(http_address) if http_address else None
        self.http_address = http_address
        if http_address and self._listener:
            self.http_address = http_address._replace(port=self._listener.getsockname()[1])
        self.page_url = public_url or _page_url(self.http_address, access)
        # An in-memory database is that of one `ccld run`, whose only agent reports all of its ranks at once.
        since = -math.inf if store.in_memory else time.monotonic()
        self._dispatcher = Dispatcher(actions)
        self._analyzer = Analyzer(store, self._dispatcher, keep_days, listening_since=since, private=private)
        self._service = GrpcService(self._analyzer, access.agents, self.page_url)
        self._closing, self._idle = threading.Event(), IdleSelector()
        self._http: HttpServer | None = None
        listening: concurrent.futures.Future[int] = concurrent.futures.Future()

        def serve() -> None:
            with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(self._idle)) as runner:
                runner.run(self._serve(grpc_address, listening))

        self._thread = threading.Thread(target=serve, name="ccld-analyzer", daemon=True)
        self._thread.start()
        if listening.exception():
            self.close()
        self.grpc_address = Address(grpc_address.host, listening.result())

    @property
    def running(self) -> bool:
        return self._thread.is_alive() and (self._http is None or self._http.thread.is_alive())

    @property
    def reviewing(self) -> bool:
        return not self._service.stuck_s()

    def close(self) -> None:
        self._closing.set()
        if self._http is not None:
            self._http.stop()
            self._http.thread.join(2)
        self._thread.join(15)  # for the last saves, events and checkpoint
        self._dispatcher.close()

    async def _serve(self, address: Address, listening: concurrent.futures.Future[int]) -> None:
        try:
            # First load what the last analyzer left, so that no scrape of /metrics lacks its open diagnoses.
            await self._analyzer.publisher.flush(FLUSH_S)
            if self._listener and self._private:
                threading.Thread(
                    target=self._await_reader, args=[self._listener], name="ccld-http", daemon=True
                ).start()
            elif self._listener:
                self._serve_http(self._listener)
            agents, port = await self._serve_grpc(address)
        except Exception as error:
            listening.set_exception(error)
            return
        listening.set_result(port)
        await review_until(self._closing, self._analyzer, self._service, self._idle)
        await agents.stop(0)
        # gRPC logs a traceback for each call that is still ending when the loop closes.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(calls, timeout=1)
        await shut_down(self._analyzer, self._dispatcher)

    async def _serve_grpc(self, address: Address) -> tuple[grpc.aio.Server, int]:
        access = self._access
        try:
            agents = grpc.aio.server(
                handlers=[self._service.handlers()], options=server_options(room_for_connections())
            )
            if access.tls is None:
                port = agents.add_insecure_port(str(address))
            else:
                identity, ca = (access.tls.key, access.tls.certificate), access.agents.ca
                port = agents.add_secure_port(str(address), grpc.ssl_server_credentials([identity], ca, ca is not None))
            if access.agents.own_user_only:
                self._service.listening_on = [(one, port) for one in _loopback_addresses(address.host)]
            await agents.start()
        except Exception as error:
            raise CannotListen(f"{address} ({error})") from error
        return agents, port

    def _await_reader(self, listener: socket.socket) -> None:
        """Start HTTP when the first reader connects, so that most runs skip the half second of loading FastAPI."""
        callers = select.poll()
        callers.register(listener, select.POLLIN)
        while not self._closing.is_set():
            if callers.poll(1000):
                return self._serve_http(listener)
        listener.close()

    def _serve_http(self, listener: socket.socket) -> None:
        from ..web.app import make_app
        from ..web.listener import HttpServer
        from ..web.sources import Sources
        from .metrics import ServiceMetrics

        analyzer, service = self._analyzer, self._service
        sources = Sources(
            analyzer.publisher.snapshots,
            analyzer.publisher.find,
            analyzer.records,
            started=lambda: analyzer.reviews > 0,
            stuck_s=service.stuck_s,
            collectors=(ServiceMetrics(analyzer, service, self.page_url), service.lags, self._dispatcher),
        )
        self._http = HttpServer(make_app(sources, self._access.readers), listener, self._access, self._host_names)


def _page_url(address: Address | None, access: Access) -> str:
    if address is None:
        return ""
    everywhere = not address.host.strip("0.:")
    named = address._replace(host=socket.gethostname()) if everywhere else address
    return f"{'https' if access.tls else 'http'}://{named}/"


def _host_names(address: Address | None, public_url: str | None) -> frozenset[str]:
    """List the host names that an HTTP request may use for this analyzer."""
    names = (
        "localhost",
        socket.gethostname(),
        address and address.host,
        urllib.parse.urlsplit(public_url or "").hostname,
    )
    return frozenset(name.lower().removesuffix(".") for name in names if name)


def _loopback_addresses(host: str) -> set[Ip]:
    """List the addresses on which gRPC may listen for `host`. Its resolver gives localhost both IPv4 and IPv6."""
    found = {plain_ip(str(one[4][0])) for one in socket.getaddrinfo(host, None)}
    usual = {plain_ip("127.0.0.1"), plain_ip("::1")}
    return found | {one for one in usual if all(one.version != other.version for other in found)}


def check_free(address: Address) -> None:
    if address.port:
        _listen(address).close()


def _listen(address: Address) -> socket.socket:
    try:
        family, _, _, _, resolved = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(resolved, family=family)
    except UnicodeError as error:
        raise CannotListen(f"{address} (the host name is not valid)") from error
    except OSError as error:
        raise CannotListen(f"{address} ({(error.strerror or str(error)).partition(' (')[0]})") from error
