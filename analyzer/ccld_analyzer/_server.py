"""The analyzer as a service: gRPC, HTTP and the review of every job, on one event loop in a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import logging
import socket
import threading
from typing import NamedTuple

import grpc
import uvicorn

from ccld_proto.v1.telemetry_pb2_grpc import add_AnalyzerServicer_to_server

from ._analyzer import Analyzer
from .ingest._grpc import SERVER_OPTIONS, Service
from .store._store import Changes, Store, StoreError
from .web._app import make_app

_log = logging.getLogger("ccld.analyzer")

REVIEW_EVERY_S = 0.5


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class CannotListen(Exception):
    pass


class Server:
    """Serves from when it is made until it is closed. Port 0 takes a free port."""

    def __init__(self, grpc_address: Address, http_address: Address, store: Store) -> None:
        self._store = store
        self._analyzer = Analyzer()
        self._analyzer.restore(store)
        self._store_failing = False
        self._closing = threading.Event()
        if grpc_address.port:
            _listen(grpc_address).close()  # gRPC would log a page of its own, and not say why it failed
        self._http_socket = _listen(http_address)
        self.http_address = Address(http_address.host, self._http_socket.getsockname()[1])
        listening: concurrent.futures.Future[int] = concurrent.futures.Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(grpc_address, listening)), name="ccld-analyzer", daemon=True
        )
        self._thread.start()
        self.grpc_address = Address(grpc_address.host, listening.result())

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(10)

    async def _serve(self, address: Address, listening: concurrent.futures.Future[int]) -> None:
        reviewed = asyncio.Condition()
        try:
            agents = grpc.aio.server(options=SERVER_OPTIONS)
            add_AnalyzerServicer_to_server(Service(self._analyzer, reviewed), agents)
            port = agents.add_insecure_port(str(address))
            await agents.start()
            app = make_app(self._analyzer, self._store)
        except Exception as error:
            listening.set_exception(CannotListen(f"{address} ({error})"))
            return
        web = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=1))
        serving = asyncio.create_task(web.serve([self._http_socket]))
        listening.set_result(port)
        saving = asyncio.create_task(self._save())
        while not self._closing.is_set():
            self._analyzer.review()
            if saving.done():
                saving = asyncio.create_task(self._save())
            # Watchers normally hear only what is stored, but a database that hangs must not keep a verdict from them.
            await asyncio.wait([saving], timeout=REVIEW_EVERY_S)
            async with reviewed:
                reviewed.notify_all()
            await asyncio.to_thread(self._closing.wait, REVIEW_EVERY_S)
        web.should_exit = True
        await agents.stop(0)
        await saving
        self._analyzer.review()
        await self._save()
        with contextlib.suppress(Exception):
            await serving

    async def _save(self) -> None:
        changes, self._analyzer.unsaved = self._analyzer.unsaved, Changes()
        if not changes.jobs and not changes.diagnoses:
            return
        try:
            await asyncio.to_thread(self._store.save, changes)
            self._store_failing = False
        except StoreError as error:
            if not self._store_failing:
                _log.warning("The database failed: %s. Diagnosis goes on, and is saved when it is back.", error)
            self._store_failing = True
            newer = self._analyzer.unsaved
            self._analyzer.unsaved = Changes(changes.jobs | newer.jobs, changes.diagnoses | newer.diagnoses)


def _listen(address: Address) -> socket.socket:
    try:
        family, _, _, _, resolved = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(resolved, family=family)
    except OSError as error:
        raise CannotListen(f"{address} ({(error.strerror or str(error)).partition(' (')[0]})") from error
