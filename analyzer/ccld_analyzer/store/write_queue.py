"""Writes what the analyzer has in memory to the database, without ever blocking the analyzer.

Calls to the store run in a worker thread, one at a time. All other code here runs on the analyzer's event loop.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

import anyio.to_thread

from ..ingest.attempts import Attempt, Attempts
from ..monitor.snapshot import JobSnapshot
from ..monitor.witnesses import WITNESS_VALID_S, Witnesses
from ..schema.events import Event
from .backlog import Backlog
from .claims import Claim, Denial, Grant, Renaming
from .clocks import Clock
from .outbox import EventQueue, Outbox
from .save_state import SaveState
from .store import Changes, Store
from .upkeep import BATCH

_Result = TypeVar("_Result")

# How often an attempt's counters are saved, which also renews its lease. With many attempts, the rate is capped.
_COUNTERS_EVERY_S, _COUNTERS_A_SECOND = 3.0, 250
_UPKEEP_EVERY_S = 5.0


class WriteQueue:
    def __init__(
        self, store: Store, events: EventQueue, attempts: Attempts, witnesses: Witnesses, keep_days: float, clock: Clock
    ) -> None:
        self._store, self._attempts, self._witnesses = store, attempts, witnesses
        self._keep_days, self._clock = keep_days, clock
        store.receiver = events.receiver
        self.tracked: dict[Attempt, SaveState] = {}
        self.backlog, self.outbox = Backlog(), Outbox(events)
        self.inherited: list[JobSnapshot] = []  # attempts that an earlier analyzer left, not reported since
        self._called_at = math.inf
        self._counters_at = self._upkeep_at = -math.inf

    @property
    def waited_s(self) -> float:
        """Return how long the current call to the database has been running, or 0 if there is none."""
        return max(self._clock.monotonic() - self._called_at, 0)

    def retire(self, state: SaveState) -> None:
        """Stop tracking an attempt, and keep it in the backlog if it is not fully saved."""
        del self.tracked[state.attempt]
        self.backlog.add(state)
        if not (state.claimed or state.has_moved):  # it may be an inherited attempt, which must not be listed twice
            self.inherited = [one for one in self.inherited if one.summary.job != state.attempt.job.key]

    async def write(self, now: float, *, recovering: bool, last: bool) -> None:
        """Save each attempt that has changed. When `recovering` from a failure, or on the `last` call, save all."""
        states = [*self.backlog, *self.tracked.values()]
        every_s = max(_COUNTERS_EVERY_S, len(states) / _COUNTERS_A_SECOND)
        renew = last or recovering or now - self._counters_at >= every_s
        if recovering:  # this tests the database even if there is nothing to save, and may free a full disk
            await self._call(lambda: self._store.expire(self._keep_days))
        if now >= self._upkeep_at and not last:  # first, because the first verdict after a restart needs them
            self._witnesses.recall(await self._call(lambda: self._store.witnesses(WITNESS_VALID_S)))
        due = [one for one in states if one.is_due or (renew and one.claimed and not one.snapshot.summary.ended_at)]
        for start in range(0, len(due), BATCH):
            if unclaimed := [one for one in due[start : start + BATCH] if not one.claimed]:
                await self._claim(unclaimed, last)
            if claimed := [one for one in due[start : start + BATCH] if one.claimed]:
                await self._save(claimed)
        self._counters_at = now if renew else self._counters_at
        self.backlog.drop_saved()

    async def write_events(self) -> None:
        """Store the events that were queued during an outage and are still undelivered. Delete the finished ones."""
        if events := self.outbox.to_store():
            await self._call(lambda: self._store.save(Changes(events=events)))
            self.outbox.note_stored(events)
        if finished := self.outbox.to_delete():
            await self._call(lambda: self._store.delete_events(finished))
            self.outbox.note_deleted(finished)

    async def do_upkeep(self, now: float, *, sweep: bool) -> None:
        """Every few seconds, take over the events and attempts of stopped analyzers, and delete old attempts.

        With `sweep`, first mark the attempts that no analyzer tracks as silent or ended.
        """
        if now < self._upkeep_at:
            return
        if sweep:
            await self._call(self._store.sweep)
        self._take_over(await self._call(self._store.take_orphans), [*self.backlog, *self.tracked.values()])
        more = await self._call(lambda: self._store.expire(self._keep_days))
        self._upkeep_at = now if more else now + _UPKEEP_EVERY_S
        self.inherited = await self._call(self._store.inherit)

    async def leave(self) -> bool:
        """Close the database for good. Return False if data is left in SQLite's -wal file."""
        return self._store.in_memory or await self._call(self._store.leave)

    async def _claim(self, unclaimed: list[SaveState], last: bool) -> None:
        """Ask the database for these attempts' numbers and stored history, and make this analyzer their owner."""
        taken = defaultdict(set)
        for attempt, state in self.tracked.items():
            if state.claimed:
                taken[attempt.job.key].add(attempt.job.attempt)
        claims = [
            Claim(
                one.snapshot.summary,
                one.attempt.launch,
                dict(one.attempt.processes),
                one.attempt.received_at,
                one.monitor.reconnects.waiting and not last,
                frozenset(taken[one.attempt.job.key]),
                one.monitor.births(),
                self._may_be_renamed(one),
            )
            for one in unclaimed
        ]
        answers = await self._call(lambda: self._store.claim(claims))
        now, granted = self._clock.monotonic(), set()
        for state, claim, answer in zip(unclaimed, claims, answers, strict=True):
            if isinstance(answer, Grant):
                self._attempts.recall(state.attempt, answer.attempt.processes)
                state.note_claimed(answer.attempt, now)
                self._take_over(answer.events, [state])
                state.saved_processes = len(answer.attempt.processes or claim.processes)
                granted.add((claim.summary.job, answer.attempt.number))
            elif isinstance(answer, Renaming):
                if self._may_be_renamed(state):  # the next review gives it a new monitor, which claims it
                    self._attempts.rename(self.tracked.pop(state.attempt).attempt, *answer)
            elif answer is Denial.THEIRS:
                state.denied_at = now
            elif answer is None:
                state.unstorable = True
        self.inherited = [one for one in self.inherited if (one.summary.job, one.summary.attempt) not in granted]

    def _may_be_renamed(self, state: SaveState) -> bool:
        """Return whether the attempt's ranks may spell its key in several ways, and nobody has been told of it yet."""
        is_new = state.attempt in self.tracked and not (
            state.monitor.restored or state.announced or state.attempt.closed
        )
        return is_new and bool(state.attempt.rendezvous.terms)

    async def _save(self, claimed: list[SaveState]) -> None:
        """Save these attempts with their diagnoses and events. Mark as unclaimed those that another analyzer took."""
        changes, written = Changes(), []
        for state in claimed:
            changes.jobs[state.key] = job = state.stored_job()
            changes.diagnoses |= state.unsaved
            written.append((state, job, dict(state.unsaved), state.announced))
            self.outbox.hold(state.take_changes())
        changes.events = self.outbox.to_store()
        lost = await self._call(lambda: self._store.save(changes))
        unannounced = self.outbox.note_stored(changes.events, changes.diagnoses_of(lost))
        for state, job, diagnoses, announced_before in written:
            if state.key in lost:
                state.announced = state.announced if unannounced.isdisjoint(diagnoses) else announced_before
                state.claimed = False
            else:
                state.note_saved(job, diagnoses)

    def _take_over(self, events: list[Event], states: Iterable[SaveState]) -> None:
        """Queue another analyzer's undelivered events. If one is outdated, its attempt later sends a correction."""
        self.outbox.take_over(events)
        if latest := {event.diagnosis: event for event in events}:
            for state in states:
                state.note_late(latest)

    async def _call(self, call: Callable[[], _Result]) -> _Result:
        """Run a call to the store in a worker thread. anyio's are daemon threads, so a hung call cannot block exit."""

        def timed() -> _Result:  # in the worker, so that a busy event loop does not count as a slow database
            self._called_at = self._clock.monotonic()
            try:
                return call()
            finally:
                self._called_at = math.inf

        return await anyio.to_thread.run_sync(timed, abandon_on_cancel=True)
