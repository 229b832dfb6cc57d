"""The analyzer as a service: gRPC and the review of every job on one event loop in a thread, and HTTP on another."""

import asyncio
import concurrent.futures
import resource
import select
import socket
import threading
import urllib.parse
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import grpc

from ..access import OPEN, Access
from ..socket_owner import Ip, plain_ip
from ..store.store import Store
from .analyzer import Analyzer
from .grpc_service import MOST_CALLS, Service, server_options
from .main_loop import Reviews

if TYPE_CHECKING:
    from ..actions.webhook import Webhook
    from ..web.listener import HttpServer

# One for each agent and each watcher, and some over, so that those past the limits can be told why.
MOST_CONNECTIONS = 2 * MOST_CALLS + 1024
# For HTTP and the database, which agents must not leave without any.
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
    return min(MOST_CONNECTIONS, max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2))


class Server:
    """Serves from when it is made until it is closed. Port 0 takes a free port, and no address means no HTTP.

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
        webhook: "Webhook | None" = None,
        public_url: str | None = None,
        private: bool = False,
    ) -> None:
        if private:  # the readers' token is printed in the job's log, which other users can often read
            access = replace(access, readers=replace(access.readers, own_user_only=True))
        self._host_names = _host_names(http_address, public_url)
        self._analyzer, self._webhook = Analyzer(private=private), webhook
        self._reviews = Reviews(self._analyzer, store, keep_days, webhook)
        self._reviewed = asyncio.Condition()
        self._service = Service(self._analyzer, self._reviewed, access.agents)
        self._closing = threading.Event()
        check_free(grpc_address)  # gRPC would log a page of its own, and not say why it failed
        self._http: HttpServer | None = None
        self.http_address = http_address and self._open_http(http_address, access, on_demand=private)
        self.page_url = self._analyzer.page_url = public_url or _page_url(self.http_address, access)
        listening: concurrent.futures.Future[int] = concurrent.futures.Future()

        def serve() -> None:
            with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(self._reviews.idleness)) as runner:
                runner.run(self._serve(grpc_address, access, listening))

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
        return not self._service.stuck_s

    def close(self) -> None:
        self._closing.set()
        if self._http is not None:
            self._http.stop()
            self._http.thread.join(2)
        self._thread.join(15)  # for the last saves, posts and checkpoint
        if self._webhook is not None:
            self._webhook.close()

    def _open_http(self, address: Address, access: Access, on_demand: bool) -> Address:
        """FastAPI takes half a second of a core to load, which `ccld run` spends only if somebody opens its page."""
        listener = _listen(address)

        def await_reader() -> None:
            callers = select.poll()
            callers.register(listener, select.POLLIN)
            while not self._closing.is_set():
                if callers.poll(1000):
                    return self._serve_http(listener, access)
            listener.close()

        if on_demand:
            threading.Thread(target=await_reader, name="ccld-http", daemon=True).start()
        else:
            self._serve_http(listener, access)
        return Address(address.host, listener.getsockname()[1])

    def _serve_http(self, listener: socket.socket, access: Access) -> None:
        from ..web.app import make_app
        from ..web.listener import HttpServer
        from ..web.sources import Sources
        from .metrics import DeliveryMetrics, ServiceMetrics

        analyzer, service, records = self._analyzer, self._service, self._reviews.records
        collectors = ServiceMetrics(analyzer, service), DeliveryMetrics(records, self._webhook)
        sources = Sources(
            analyzer.snapshots,
            analyzer.find,
            records,
            lambda: analyzer.reviews > 0,
            lambda: service.stuck_s,
            collectors,
        )
        app = make_app(sources, access.readers)
        self._http = HttpServer(app, listener, access, self._host_names)

    async def _serve(self, address: Address, access: Access, listening: concurrent.futures.Future[int]) -> None:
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
            listening.set_exception(CannotListen(f"{address} ({error})"))
            return
        following = asyncio.create_task(self._service.follow_reviews())
        listening.set_result(port)
        await self._reviews.run(self._reviewed, self._closing)
        following.cancel()
        await agents.stop(0)
        # gRPC logs a traceback for each call that is still winding up when the loop closes.
        if calls := [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]:
            await asyncio.wait(calls, timeout=1)
        await self._reviews.finish()


def _page_url(address: Address | None, access: Access) -> str:
    if address is None:
        return ""
    everywhere = not address.host.strip("0.:")
    named = address._replace(host=socket.gethostname()) if everywhere else address
    return f"{'https' if access.tls else 'http'}://{named}/"


def _host_names(address: Address | None, public_url: str | None) -> frozenset[str]:
    """Lists the names by which readers may call this host."""
    names = (
        "localhost",
        socket.gethostname(),
        address and address.host,
        urllib.parse.urlsplit(public_url or "").hostname,
    )
    return frozenset(name.lower().removesuffix(".") for name in names if name)


def _loopback_addresses(host: str) -> set[Ip]:
    """Lists where gRPC may listen for `host`. It has a resolver of its own, for which localhost has both families."""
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
        raise CannotListen(f"{address} (that is no host's name)") from error
    except OSError as error:
        raise CannotListen(f"{address} ({(error.strerror or str(error)).partition(' (')[0]})") from error
