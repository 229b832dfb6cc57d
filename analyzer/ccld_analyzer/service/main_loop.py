"""The analyzer's round: review every job, save what has changed, and wake those who watch."""

import asyncio
import concurrent.futures
import logging
import threading
import time
from typing import TYPE_CHECKING

from ..store._background import in_background
from ..store.records import Records
from ..store.store import Store, StoreError
from ..store.write_queue import BEHIND_AFTER_S, Saver
from .analyzer import Analyzer
from .load import Idleness

if TYPE_CHECKING:
    from ..actions.webhook import Webhook

_log = logging.getLogger("ccld.analyzer")

REVIEW_EVERY_S = 0.5
# How long the first save and the last may hold up the analyzer's start and its end.
_FLUSH_S = 3.0


class Reviews:
    def __init__(
        self, analyzer: Analyzer, store: Store, keep_days: float = 30.0, webhook: "Webhook | None" = None
    ) -> None:
        self._analyzer, self._saver = analyzer, Saver(analyzer, store, keep_days, webhook)
        self._store, self._webhook = store, webhook
        self.records = Records(store, self._saver)
        self.idleness = Idleness()  # for the loop that this is to run on
        self._in_round = False
        analyzer.may_show_unsaved = self._may_show_unsaved
        if not store.in_memory:  # that one is `ccld run`'s own, whose one agent reports all of its ranks at once
            analyzer.listening_since = time.monotonic()
        self._saver.flush(_FLUSH_S)

    async def run(self, reviewed: asyncio.Condition, closing: threading.Event) -> None:
        saving: asyncio.Task[None] | None = None
        while not closing.is_set():
            began_s = time.thread_time()
            self._analyzer.load.note(time.monotonic(), self.idleness.seconds, self._analyzer.attempts.processes)
            self._review()
            # However long reviews take, half of the time is left for the batches.
            pause_s = max(REVIEW_EVERY_S, took_s := time.thread_time() - began_s)
            self._analyzer.round_s = took_s + pause_s
            self._saver.begin()
            if self._saver.advance():
                if saving is None or saving.done():
                    saving = asyncio.create_task(self._save())
                # Watchers hear only what is stored, but a database that hangs must not keep a verdict from them.
                await asyncio.wait([saving], timeout=0 if self._saver.behind else REVIEW_EVERY_S)
            async with reviewed:
                reviewed.notify_all()
            await asyncio.to_thread(closing.wait, pause_s)
        if saving is not None:
            saving.cancel()

    async def finish(self) -> None:
        self._review()
        saved = self._saver.flush(_FLUSH_S, last=True)
        if self._webhook is not None:
            self._webhook.close()
            saved = saved and self._saver.flush(_FLUSH_S, last=True)  # or the last posts would be repeated
        if not saved:
            _log.warning("The database is away, so what has happened since it failed is not saved.")
        if not self._store.in_memory:
            self._leave_store(_FLUSH_S if saved else _FLUSH_S / 3)

    def _leave_store(self, patience_s: float) -> None:
        try:
            whole = in_background(self._store.leave).result(patience_s)
        except (StoreError, concurrent.futures.TimeoutError):
            whole = False
        if not whole:
            _log.warning("The database was not closed. If it is SQLite, copy its -wal file together with it.")

    async def _save(self) -> None:
        while call := self._saver.advance():
            await asyncio.gather(asyncio.wrap_future(call), return_exceptions=True)  # the saver takes the error

    def _review(self) -> None:
        self._in_round = True
        self._analyzer.review()
        self._in_round = False

    def _may_show_unsaved(self) -> bool:
        """A review outside the round is a last look at a job, which is answered at once. It seldom finds anything."""
        if self._in_round:
            return False
        unshown = (one.unsaved.keys() - one.shown.keys() for one in self._analyzer.followed)
        if not self._saver.behind and any(unshown):
            self._saver.flush(BEHIND_AFTER_S)
        return True
