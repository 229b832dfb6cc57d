"""Brings the database up to date with the analyzer's memory, and never makes the analyzer wait for it.

Calls to the store run on other threads, one at a time. All else here runs on the analyzer's, between two of them.
"""

import concurrent.futures
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from ..monitor.job_monitor import Followed
from ..monitor.witnesses import WITNESS_VALID_S
from ..schema.events import Event
from ..schema.report import Diagnosis, JobSummary
from ..service.analyzer import Analyzer
from ..state.ranks import STALE_AFTER_S
from ._background import in_background
from .backlog import Backlog
from .claims import Claim, Denial, Grant
from .errors import Outage
from .hosts import Unsaved
from .outbox import Outbox
from .store import Changes, Store, StoredJob, StoreError
from .upkeep import BATCH, LEASE_S

if TYPE_CHECKING:
    from ..actions.webhook import Webhook

_log = logging.getLogger("ccld.analyzer")

_Result = TypeVar("_Result")
Call = concurrent.futures.Future[Any]
_Steps = Generator[Call, None, _Result]

# A verdict waits this long for the database. A longer wait than the second is worth a line in the log.
BEHIND_AFTER_S, _HUNG_AFTER_S = 2.0, 10.0
_RETRY_S = 1.0
# Writing an attempt's counters also renews its lease. With many attempts it is done less often.
_COUNTERS_EVERY_S, _COUNTERS_A_SECOND = 3.0, 250
_UPKEEP_EVERY_S = 5.0


class Saver:
    def __init__(self, analyzer: Analyzer, store: Store, keep_days: float, webhook: "Webhook | None" = None) -> None:
        self._analyzer, self._store, self._keep_days = analyzer, store, keep_days
        self._backlog, self._outbox = Backlog(), Outbox(webhook)
        store.receiver = webhook.receiver if webhook else None
        analyzer.save_later = self._backlog.add
        # While the database is behind, all that the analyzer holds. Any thread may read it.
        self.held: list[tuple[JobSummary, list[Diagnosis]]] = []
        self.unsaved = Unsaved()  # of those diagnoses, the ones that it lacks
        self.behind = False
        self._round: Iterator[Call] | None = None
        self._call: Call | None = None
        self._called_at = self._counters_at = self._upkeep_at = self._retry_at = -math.inf
        self._healthy_since = math.inf
        self._said: set[bool] = set()  # of this failure: whether it was an outage

    def begin(self, *, last: bool = False) -> None:
        """Starts a round of saving, unless one is under way."""
        now = time.monotonic()
        if self._round is None and (last or now >= self._retry_at):
            self._round = self._save(now, last)

    def advance(self) -> Call | None:
        """Goes as far as it can without waiting, and returns the call that the round then waits for."""
        while self._round is not None and (self._call is None or self._call.done()):
            try:
                self._call, self._called_at = next(self._round), time.monotonic()
            except StopIteration:
                if self._said:
                    _log.info("The database is back, and up to date.")
                self._round, self._call, self.behind, self._said = None, None, False, set()
                self._healthy_since = min(self._healthy_since, time.monotonic())
            except Exception as error:  # whatever it is, diagnosis goes on
                self._round, self._call, self._retry_at = None, None, time.monotonic() + _RETRY_S
                self._fail(error)
        waited_s = time.monotonic() - self._called_at if self._round else 0.0
        self.behind |= waited_s > BEHIND_AFTER_S
        if waited_s > _HUNG_AFTER_S:
            self._fail(Outage(f"it has not answered for {_HUNG_AFTER_S:.0f} s"))
        self._show()
        return self._call

    def flush(self, patience_s: float, *, last: bool = False) -> bool:
        """Blocks until all is saved, or for this long. Returns whether it is."""
        deadline = time.monotonic() + patience_s
        for is_fresh in (False, True):  # a round that is under way began before the latest review
            if is_fresh:
                self.begin(last=last)
            while call := self.advance():
                if concurrent.futures.wait([call], deadline - time.monotonic()).not_done:
                    return False
        return not self.behind

    def _show(self) -> None:
        waiting = [*self._backlog, *self._analyzer.followed] if self.behind else []
        self.unsaved = Unsaved(
            newer=[diagnosis for one in waiting if one.claimed for diagnosis in one.unsaved.values()],
            provisional=[diagnosis for one in waiting if not one.claimed for diagnosis in one.unsaved.values()],
        )
        self._analyzer.show(unsaved_too=self.behind)
        forgotten = [(one.summary, one.show(unsaved_too=True)) for one in self._backlog] if self.behind else []
        self.held = forgotten + self._analyzer.summaries()
        if unsaved := waiting or [one for one in self._analyzer.followed if one.unstorable]:
            self._outbox.post_unstored([news for one in unsaved for news in one.news()], held_too=self.behind)

    def _fail(self, error: Exception) -> None:
        self.behind, self._healthy_since = True, math.inf
        if (is_outage := isinstance(error, Outage)) not in self._said:
            self._said.add(is_outage)
            _log.warning(
                "The database failed: %s. Diagnosis goes on, and is saved when it is back.",
                error,
                exc_info=None if isinstance(error, StoreError) else error,
            )

    def _save(self, now: float, last: bool) -> _Steps[None]:
        everything = [*self._backlog, *self._analyzer.followed]
        every_s = max(_COUNTERS_EVERY_S, len(everything) / _COUNTERS_A_SECOND)
        renew = last or self.behind or now - self._counters_at >= every_s
        if self.behind:  # this shows whether it is back even if there is nothing to save, and may free a full disk
            yield from _wait_for(lambda: self._store.expire(self._keep_days))
        if now >= self._upkeep_at and not last:  # first, so that the first verdict after a restart has them
            self._analyzer.witnesses.recall((yield from _wait_for(lambda: self._store.witnesses(WITNESS_VALID_S))))
        due = [one for one in everything if one.is_due or (renew and one.claimed and one.summary.ended_at is None)]
        for start in range(0, len(due), BATCH):
            yield from self._claim([one for one in due[start : start + BATCH] if not one.claimed], last)
            yield from self._write([one for one in due[start : start + BATCH] if one.claimed])
        self._counters_at = now if renew else self._counters_at
        self._backlog.prune()
        yield from self._write_events()
        if now >= self._upkeep_at and not last:
            if now - self._healthy_since >= LEASE_S:
                yield from _wait_for(self._store.sweep)
            orphans = yield from _wait_for(self._store.take_orphans)
            self._take_over(orphans, [*self._backlog, *self._analyzer.followed])
            more = yield from _wait_for(lambda: self._store.expire(self._keep_days))
            self._upkeep_at = now if more else now + _UPKEEP_EVERY_S
            self._analyzer.inherited = yield from _wait_for(self._store.inherit)

    def _take_over(self, events: list[Event], attempts: Iterable[Followed]) -> None:
        """Post another analyzer's events, and after them the true state of these attempts' diagnoses."""
        self._outbox.take_over(events)
        if latest := {event.diagnosis: event for event in events}:
            for followed in attempts:
                followed.note_late(latest)

    def _write_events(self) -> _Steps[None]:
        """Store the events that were posted while the database was away and still wait, and delete the finished."""
        if events := self._outbox.to_store():
            yield from _wait_for(lambda: self._store.save(Changes(events=events)))
            self._outbox.note_stored(events)
        if finished := self._outbox.to_delete():
            yield from _wait_for(lambda: self._store.delete_events(finished))
            self._outbox.note_deleted(finished)

    def _claim(self, unclaimed: list[Followed], last: bool) -> _Steps[None]:
        if not unclaimed:
            return
        taken = defaultdict(set)
        for followed in self._analyzer.followed:
            if followed.claimed:
                taken[followed.attempt.job.key].add(followed.attempt.job.attempt)
        claims = []
        for followed in unclaimed:
            attempt, gathering = followed.attempt, followed.gathering and not last
            others = frozenset(taken[attempt.job.key])
            processes = dict(attempt.processes)
            claims.append(
                Claim(
                    followed.summary,
                    attempt.launch,
                    processes,
                    attempt.received_at,
                    gathering,
                    others,
                    followed.births(),
                )
            )
        answers = yield from _wait_for(lambda: self._store.claim(claims))
        now, granted = time.monotonic(), set()
        for followed, claim, answer in zip(unclaimed, claims, answers, strict=True):
            if isinstance(answer, Grant):
                self._analyzer.attempts.recall(followed.attempt, answer.processes)
                followed.adopt(answer, now)
                self._take_over(answer.events, [followed])
                followed.saved_processes = len(answer.processes or claim.processes)
                granted.add((followed.summary.job, answer.number))
            elif answer is None:
                followed.unstorable = True
            elif answer is Denial.THEIRS and now - followed.attempt.received_at > STALE_AFTER_S:
                self._analyzer.forget(followed)
                self._backlog.discard(followed)
        inherited = self._analyzer.inherited
        self._analyzer.inherited = [pair for pair in inherited if (pair[0].job, pair[0].attempt) not in granted]

    def _write(self, claimed: list[Followed]) -> _Steps[None]:
        if not claimed:
            return
        changes, written = Changes(), []
        for followed in claimed:
            attempt = followed.attempt
            grown = len(attempt.processes) != followed.saved_processes
            key = attempt.job.key, attempt.job.attempt
            processes, births = (dict(attempt.processes), followed.births()) if grown else (None, {})
            patience_s = followed.ledger.rhythm.patience_s
            changes.jobs[key] = job = StoredJob(followed.summary, processes, patience_s, births, followed.gathered_s)
            changes.diagnoses |= followed.unsaved
            written.append((followed, key, job, dict(followed.unsaved), followed.announced))
            self._outbox.hold(followed.news())
        changes.events = self._outbox.to_store()
        lost = yield from _wait_for(lambda: self._store.save(changes))
        void = self._outbox.note_stored(changes.events, changes.diagnoses_of(lost))
        for followed, key, job, diagnoses, announced in written:
            if key in lost:
                followed.announced = followed.announced if void.isdisjoint(diagnoses) else announced
                followed.claimed = False
                continue
            followed.saved = job.summary
            followed.saved_processes = len(job.processes) if job.processes else followed.saved_processes
            followed.shown |= diagnoses
            followed.unsaved = {name: one for name, one in followed.unsaved.items() if diagnoses.get(name) is not one}


def _wait_for(call: Callable[[], _Result]) -> _Steps[_Result]:
    future = in_background(call)
    yield future
    return future.result()
