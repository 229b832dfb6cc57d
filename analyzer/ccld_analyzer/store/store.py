"""Reads and writes the database for one analyzer, from any thread. Other analyzers may share the database."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import sqlalchemy as sa

from ..monitor.job_monitor import SILENT_JOB_ENDS_S
from ..monitor.snapshot import JobSnapshot
from ..schema.events import Event
from ..schema.report import Diagnosis, Host, JobSummary
from . import claims, pages, rows, tables, upkeep
from . import stored_events as events
from .clocks import Clock, RunningClock, WallClockSteps
from .database import Database
from .errors import BadRow, Outage
from .hosts import HostFilter, Unsaved, ranked, with_unsaved, witnesses
from .owners import new_owner

_log = logging.getLogger("ccld.analyzer")
_Result = TypeVar("_Result")

# How long opening may take: more than the connection timeout. A longer migration goes on in the background.
_OPENS_WITHIN_S = 6.0
# If a query for a REST list takes longer than this, the list is served from memory.
LISTS_WITHIN_S = 3.0


@dataclass(frozen=True)
class StoredJob:
    summary: JobSummary
    processes: dict[int, int] | None = None  # by rank; None if they are as stored
    stall_limit_s: float = 0.0
    births: dict[int, int] = field(default_factory=dict)  # written with the processes
    reconnect_wait_s: float = 0.0


@dataclass
class Changes:
    jobs: dict[rows.Key, StoredJob] = field(default_factory=dict)
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)

    def diagnoses_of(self, keys: set[rows.Key]) -> set[str]:
        """Return the ids of the diagnoses that belong to these attempts."""
        return {id for id, one in self.diagnoses.items() if (one.job, one.attempt) in keys}


class Store:
    def __init__(self, url: str, clock: Clock = time) -> None:
        """Open and migrate the database. During an outage, the first write that succeeds migrates it."""
        self._database, self._owner, self._clock = Database(url, clock), new_owner(), clock
        self.in_memory = self._database.in_memory
        self.receiver: str | None = None  # where this analyzer's events go, if it has any action
        self._running, self._steps = RunningClock(clock), WallClockSteps(clock, SILENT_JOB_ENDS_S)
        self._starting = True
        self._predecessors: list[str | None] | None = None
        self._overdue: Future[Any] | None = None
        self._has_warned = False
        with contextlib.suppress(Outage, TimeoutError):
            _in_daemon_thread(self._database.migrate).result(_OPENS_WITHIN_S)

    def close(self) -> None:
        self._database.close()

    def leave(self) -> bool:
        """Release undelivered events to the next analyzer, and close. Return False if SQLite's -wal file has data."""
        try:
            if self.receiver:
                self._write(lambda it, now: events.give_up(it, now, self._owner), exclusive=False)
        finally:
            whole = self._database.checkpoint()
            self.close()
        return whole

    def claim(self, wanted: list[claims.Claim]) -> list[claims.Answer | None]:
        """Claim attempts for this analyzer. The answer is None for an attempt that the database cannot store."""
        claimant = claims.Claimant(self._owner, self.receiver, self._clock)
        try:
            return [*self._write(lambda it, now: claims.settle(it, now, claimant, wanted), exclusive=True)]
        except BadRow as error:
            if len(wanted) > 1:
                return [answer for one in wanted for answer in self.claim([one])]
            self._warn_of_refusal(wanted[0].summary.job, error)
            return [None]

    def save(self, changes: Changes) -> set[rows.Key]:
        """Save the changes. Skip the attempts that this analyzer no longer owns, and return their keys."""
        with contextlib.suppress(BadRow):
            return self._save(changes)
        lost: set[rows.Key] = set()
        for job, single in _one_by_one(changes):
            try:
                lost |= self._save(single)
            except BadRow as error:
                self._warn_of_refusal(job, error)
        return lost

    def inherit(self) -> list[JobSnapshot]:
        """Return the attempts that earlier analyzers on this host left running, and that none has claimed since."""
        if self._predecessors is None:
            self._database.migrate()
            self._predecessors = self._database.read(upkeep.predecessors)
        if not (owners := self._predecessors):
            return []
        if not (inherited := self._database.write(lambda it, _: upkeep.inherit(it, owners), exclusive=True)):
            self._predecessors = []
        return inherited

    def sweep(self) -> None:
        """Mark abandoned attempts as silent or ended.

        The database must have worked for a whole lease, so that every live analyzer has had time to write.
        """
        self._write(lambda it, now: upkeep.sweep(it, now, self._steps, self.receiver), exclusive=True)

    def expire(self, keep_days: float) -> bool:
        """Delete some of the attempts that ended over `keep_days` ago, and return whether there may be more."""
        keep_s = keep_days * 86_400
        deleted = self._write(lambda it, now: upkeep.expire(it, now, self._running.advance(it), keep_s), exclusive=True)
        return deleted == upkeep.BATCH

    def take_orphans(self) -> list[Event]:
        """Take and return the events whose analyzer has stopped. Each call also renews this analyzer's own lease."""
        if not (receiver := self.receiver):
            return []
        taken = self._write(
            lambda it, now: events.take_orphans(it, now, receiver, self._owner, starting=self._starting), exclusive=True
        )
        self._starting = False
        return taken

    def delete_events(self, ids: set[str]) -> None:
        self._write(lambda it, _: events.delete(it, ids), exclusive=False)

    def jobs(self, where: Mapping[str, object], limit: int, before: int | None) -> tuple[list[JobSummary], int | None]:
        """Return a page of attempts, newest first. A list of only ended attempts is sorted by their end times."""
        # A cursor below `PLACES` is a row's position, from an earlier release.
        if where.get("state") == "ended" and (before is None or before >= pages.PLACES):
            bodies, cursor = self._read(lambda it: pages.last_ended(it, where, limit, before))
        else:
            bodies, cursor = self._read(lambda it: pages.newest(it, tables.jobs, where, limit, before))
        return rows.parse(JobSummary, bodies), cursor

    def diagnoses(
        self, where: Mapping[str, object], limit: int, before: int | None
    ) -> tuple[list[Diagnosis], int | None]:
        bodies, cursor = self._read(lambda it: pages.newest(it, tables.diagnoses, where, limit, before))
        return rows.parse(Diagnosis, bodies), cursor

    def hosts(
        self, wanted: HostFilter, limit: int, skipped: int | None, unsaved: Unsaved | None = None
    ) -> tuple[list[Host], int | None]:
        convictions = with_unsaved(unsaved or Unsaved())
        found = self._read(lambda it: ranked(it, convictions, wanted, limit + 1, skipped or 0))
        return found[:limit], (skipped or 0) + limit if len(found) > limit else None

    def witnesses(self, within_s: float) -> list[tuple[str, str]]:
        """List (host, tenant) pairs where the tenant's job blames the hardware, or did in the last `within_s`."""
        return self._database.write(lambda it, now: witnesses(it, now - within_s), exclusive=False)

    def _save(self, changes: Changes) -> set[rows.Key]:
        def write(connection: sa.Connection, now: float) -> set[rows.Key]:
            jobs, key_names = tables.jobs.c, ("job", "attempt")
            query = sa.select(jobs.job, jobs.attempt, jobs.owner).where(rows.has_key(tables.jobs, changes.jobs))
            mine = {(row.job, row.attempt) for row in connection.execute(query) if row.owner == self._owner}
            lost = {key for key in changes.jobs if (rows.storable(key[0]), key[1]) not in mine}
            kept = {key: stored for key, stored in changes.jobs.items() if key not in lost}
            changed = [
                rows.key_columns(key)
                | rows.job_row(stored.summary)
                | {"patience_s": stored.stall_limit_s, "gathered_s": stored.reconnect_wait_s}
                for key, stored in kept.items()
            ]
            rows.update(connection, tables.jobs, key_names, [row | {"written_at": now} for row in changed])
            for key, stored in kept.items():
                if stored.processes is not None:
                    row = rows.processes_row(key, stored.processes, stored.births)
                    rows.upsert(connection, tables.processes, key_names, row)
            for diagnosis in changes.diagnoses.values():
                if (diagnosis.job, diagnosis.attempt) not in lost:
                    rows.save_diagnosis(connection, diagnosis)
            if self.receiver:
                refused = changes.diagnoses_of(lost)
                kept_events = [event for event in changes.events if event.diagnosis not in refused]
                events.add(connection, now, kept_events, self.receiver, self._owner)
            return lost

        return self._write(write, exclusive=False)

    def _write(self, work: Callable[[sa.Connection, float], _Result], *, exclusive: bool) -> _Result:
        def timed(connection: sa.Connection, now: float) -> _Result:
            self._steps.note(now)
            return work(connection, now)

        return self._database.write(timed, exclusive=exclusive)

    def _read(self, work: Callable[[sa.Connection], _Result]) -> _Result:
        if self._overdue is not None and not self._overdue.done():  # or threads would pile up behind it
            raise Outage("it does not answer")
        reading = _in_daemon_thread(lambda: self._database.read(work))
        try:
            return reading.result(LISTS_WITHIN_S)
        except TimeoutError:
            self._overdue = reading
            raise Outage("it does not answer") from None

    def _warn_of_refusal(self, job: str | None, error: BadRow) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The database refuses a row of job %r: %s. Such rows are not saved. Check that its encoding is UTF-8.",
                job,
                error,
            )


def _in_daemon_thread(call: Callable[[], _Result]) -> Future[_Result]:
    """Start a call that may never return, as on a dead file system, for a caller that has no event loop.

    An executor would not do, because Python waits for its threads at exit.
    """
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="ccld-store", daemon=True).start()
    return future


def _one_by_one(changes: Changes) -> Iterator[tuple[str | None, Changes]]:
    """Split changes into small ones, to isolate a bad row. Each diagnosis keeps its attempt, for the owner check."""
    for diagnosis in changes.diagnoses.values():
        key = diagnosis.job, diagnosis.attempt
        job = {key: replace(changes.jobs[key], processes=None)} if key in changes.jobs else {}
        yield (
            diagnosis.job,
            Changes(job, {diagnosis.id: diagnosis}, [one for one in changes.events if one.diagnosis == diagnosis.id]),
        )
    for key, stored in changes.jobs.items():
        yield key[0], Changes({key: stored})
    yield None, Changes(events=[one for one in changes.events if one.diagnosis not in changes.diagnoses])
