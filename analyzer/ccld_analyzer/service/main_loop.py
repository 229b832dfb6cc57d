"""The analyzer's main loop: review every job, save and publish what changed, and notify each `ccld run`."""

import asyncio
import contextlib
import logging
import threading
import time

from ..actions.dispatcher import Dispatcher
from ..store.errors import StoreError
from .analyzer import Analyzer
from .grpc_service import GrpcService
from .load import IdleSelector

_log = logging.getLogger("ccld.analyzer")

_REVIEW_EVERY_S = 0.5
# How long the first save may delay the analyzer's start, and the last save its exit.
FLUSH_S = 3.0


async def review_until(closing: threading.Event, analyzer: Analyzer, service: GrpcService, idle: IdleSelector) -> None:
    while not closing.is_set():
        began_s = time.thread_time()
        analyzer.load.note(analyzer.clock.monotonic(), idle.seconds, analyzer.attempts.processes)
        analyzer.review()
        # However long reviews take, half of the time is left for the batches.
        pause_s = max(_REVIEW_EVERY_S, took_s := time.thread_time() - began_s)
        analyzer.round_s = took_s + pause_s
        await analyzer.publisher.publish(_REVIEW_EVERY_S)
        await service.notify_callers()
        await asyncio.to_thread(closing.wait, pause_s)


async def shut_down(analyzer: Analyzer, dispatcher: Dispatcher) -> None:
    """Review and save once more, deliver the last events, and close the database. Each step has a time limit."""
    analyzer.review()
    saved = await analyzer.publisher.flush(FLUSH_S, last=True)
    if dispatcher.receiver:
        dispatcher.close()
        # This deletes the events that were just delivered, which the next analyzer would otherwise repeat.
        saved = saved and await analyzer.publisher.flush(FLUSH_S, last=True)
    if not saved:
        _log.warning("The database is down, so whatever happened since it failed is not saved.")
    analyzer.publisher.stop_saving()
    with contextlib.suppress(StoreError, TimeoutError):
        if await asyncio.wait_for(analyzer.writes.leave(), FLUSH_S if saved else FLUSH_S / 3):
            return
    _log.warning("The database was not closed cleanly. If you copy an SQLite database, copy its -wal file too.")
