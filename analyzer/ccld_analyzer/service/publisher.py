"""Decides when readers and actions learn of a diagnosis.

A diagnosis is shown once it is saved, so that it survives a crash of the analyzer. If the database has failed, or a
call to it has taken 2 s, the diagnosis is shown unsaved.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterable

from ..monitor.snapshot import JobSnapshot
from ..store.clocks import Clock
from ..store.errors import Outage, StoreError
from ..store.hosts import Unsaved
from ..store.records import Memory, Records
from ..store.save_state import SaveState
from ..store.upkeep import LEASE_S
from ..store.write_queue import WriteQueue

_log = logging.getLogger("ccld.analyzer")

# If a call to the database takes longer than this, the database is behind, and diagnoses are shown unsaved.
_BEHIND_AFTER_S = 2.0
# A call that takes this long is logged as a failure.
_HUNG_AFTER_S = 10.0
_RETRY_S = 1.0


class Publisher:
    """Saves each review and holds the snapshots that readers see. Only `snapshots` and `find` are thread-safe."""

    def __init__(self, writes: WriteQueue, records: Records, clock: Clock) -> None:
        self._writes, self._records, self._clock = writes, records, clock
        self.forgotten: list[SaveState] = []  # attempts that are no longer tracked, but whose rosters are kept
        self._shown: dict[SaveState, JobSnapshot] = {}
        self._listed: list[JobSnapshot] = []
        self._by_key: dict[tuple[str | None, int | None], JobSnapshot] = {}
        self._saving: asyncio.Task[None] | None = None
        self._behind = False
        self._retry_at, self._healthy_since = -math.inf, math.inf
        self._logged: set[bool] = set()  # which kinds of the current failure are logged: True for an outage

    def snapshots(self) -> list[JobSnapshot]:
        """List the attempts that this analyzer tracks, and those that an earlier analyzer on this host left."""
        return self._listed

    def find(self, job: str, attempt: int) -> JobSnapshot | None:
        """Find an attempt that this analyzer tracks, or an ended one whose roster it still has."""
        return self._by_key.get((job, attempt))

    def shown(self, state: SaveState) -> JobSnapshot:
        """Return an attempt's latest snapshot, with only the diagnoses that may be shown."""
        shown = self._shown.get(state)
        return state.snapshot._replace(diagnoses=shown.diagnoses if shown else (), stop=bool(shown and shown.stop))

    async def publish(self, wait_s: float) -> None:
        """Start saving the latest review, wait up to `wait_s` for a healthy database, and show what may be shown."""
        if saving := self._start_saving():
            await asyncio.wait([saving], timeout=0 if self._behind else wait_s)
        if not (saving and saving.done()):
            self.show()

    async def publish_now(self) -> None:
        """Show the whole of the latest review, for a `ccld run` that is about to exit. Save new diagnoses first."""
        has_new = any(
            state.unsaved.keys() - {one.id for one in self.shown(state).diagnoses}
            for state in self._writes.tracked.values()
            if state.unsaved
        )
        if has_new and not self._behind and not await self.flush(_BEHIND_AFTER_S):
            self._behind = True
        self.show(unsaved_too=True)

    async def flush(self, limit_s: float, *, last: bool = False) -> bool:
        """Wait up to `limit_s` until everything is saved, and return whether it is."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                if self._saving:  # it may have begun before the latest review
                    await asyncio.wait([self._saving])
                if saving := self._start_saving(last=last):
                    await asyncio.wait([saving])
                    return not self._behind
        self.show()
        return False

    def stop_saving(self) -> None:
        """Abandon a round of saving that is still running, so that it does not write to a database that is closing."""
        if self._saving:
            self._saving.cancel()

    def show(self, *, unsaved_too: bool = False) -> None:
        """Renew the snapshots that readers see. If the database is failing or slow, also deliver events unsaved."""
        writes = self._writes
        self._behind |= writes.waited_s > _BEHIND_AFTER_S
        if writes.waited_s > _HUNG_AFTER_S:
            self._note_failure(Outage(f"it has not answered for {_HUNG_AFTER_S:.0f} s"))
        unsaved_too |= self._behind
        self._shown = {state: self._visible(state, unsaved_too) for state in writes.tracked.values()}
        self._list(unsaved_too)
        backlog, tracked = (list(writes.backlog), list(self._shown)) if self._behind else ([], [])
        ended = [state.snapshot._replace(diagnoses=state.diagnoses()) for state in backlog]
        self._records.memory = Memory(self._behind, ended + self._listed, _unsaved(backlog + tracked))
        if unsaved := backlog + tracked or [state for state in self._shown if state.unstorable]:
            changes = [change for state in unsaved for change in state.take_changes()]
            writes.outbox.post_unstored(changes, held_too=self._behind)

    def _visible(self, state: SaveState, unsaved_too: bool) -> JobSnapshot:
        """Return an attempt's snapshot with the newest version of each diagnosis that is saved or was shown before."""
        saved, state.newly_saved = state.newly_saved, {}
        if not state.unsaved:
            return state.snapshot
        earlier = self.shown(state)
        versions = {one.id: one for one in earlier.diagnoses} | saved
        if unsaved_too or state.unstorable:
            versions |= state.unsaved
        diagnoses = [versions[one.id] for one in state.diagnoses() if one.id in versions]
        # A job is stopped only once the diagnosis that explains the stop can be shown.
        stop = state.snapshot.stop and (earlier.stop or state.unsaved.keys() <= versions.keys())
        return state.snapshot._replace(diagnoses=diagnoses, stop=stop)

    def _list(self, unsaved_too: bool) -> None:
        # A new attempt may be one that an earlier analyzer left. Until the database tells, only one of them is listed.
        inherited = self._writes.inherited
        inherited_jobs, replaced, listed = {one.summary.job for one in inherited}, set(), []
        for state, snapshot in self._shown.items():
            if not state.has_number and snapshot.summary.job in inherited_jobs:
                if not snapshot.diagnoses and (state.monitor.reconnects.waiting or not unsaved_too):
                    continue
                replaced.add(snapshot.summary.job)
            listed.append(snapshot)
        self._listed = [one for one in inherited if one.summary.job not in replaced] + listed
        findable = {state: state.monitor.snapshot() for state in self.forgotten} | self._shown
        # Until the database numbers an attempt, it is called 0, which may be the number of an earlier attempt.
        numbered = (snapshot for state, snapshot in findable.items() if state.has_number or unsaved_too)
        self._by_key = {(one.summary.job, one.summary.attempt): one for one in numbered}

    def _start_saving(self, *, last: bool = False) -> asyncio.Task[None] | None:
        """Start a round of saving, unless one is running or has just failed. Return the round that is running."""
        now = self._clock.monotonic()
        if self._saving is None and (last or now >= self._retry_at):
            self._saving = asyncio.create_task(self._save(now, last))
        return self._saving

    async def _save(self, now: float, last: bool) -> None:
        try:
            await self._writes.write(now, recovering=self._behind, last=last)
            self.show()
            await self._writes.write_events()
            if not last:
                await self._writes.do_upkeep(now, sweep=now - self._healthy_since >= LEASE_S)
        except Exception as error:  # whatever it is, diagnosis goes on
            self._retry_at = self._clock.monotonic() + _RETRY_S
            self._note_failure(error)
        else:
            if self._logged:
                _log.info("The database is back, and up to date.")
            self._behind, self._logged = False, set()
            self._healthy_since = min(self._healthy_since, self._clock.monotonic())
        self._saving = None
        self.show()

    def _note_failure(self, error: Exception) -> None:
        self._behind, self._healthy_since = True, math.inf
        if (is_outage := isinstance(error, Outage)) not in self._logged:
            self._logged.add(is_outage)
            message = "The database failed: %s. Diagnosis goes on, and the results are saved when the database is back."
            _log.warning(message, error, exc_info=None if isinstance(error, StoreError) else error)


def _unsaved(states: Iterable[SaveState]) -> Unsaved:
    by_claim = [(state.claimed, diagnosis) for state in states for diagnosis in state.unsaved.values()]
    return Unsaved([one for claimed, one in by_claim if claimed], [one for claimed, one in by_claim if not claimed])
