"""Tracks, for one attempt, what is not saved yet and which changes have already been announced as events."""

import math
from collections.abc import Mapping

from ..monitor.job_monitor import JobMonitor, Review, StoredAttempt
from ..schema.events import Change, Event, changes
from ..schema.report import Diagnosis, JobSummary, shifted
from ..state.ranks import STALE_AFTER_S
from .rows import Key
from .store import StoredJob

# The limit for one attempt during a database outage. The oldest resolved diagnosis is dropped first.
_MAX_UNSAVED_DIAGNOSES = 512
_COUNTERS = ("operations", "dropped_records", "last_heard_at")


class SaveState:
    def __init__(self, monitor: JobMonitor) -> None:
        self.monitor, self.attempt = monitor, monitor.attempt
        self.snapshot = monitor.snapshot()  # the latest, saved or not
        self.claimed = False  # the database has numbered the attempt, and this analyzer owns it
        self.unstorable = False  # the database will never accept the attempt
        self.denied_at = -math.inf  # when a claim last failed because another analyzer owns the attempt
        self.saved: JobSummary | None = None
        self.saved_processes = 0
        self.unsaved: dict[str, Diagnosis] = {}
        self.newly_saved: dict[str, Diagnosis] = {}  # until the publisher takes them
        self.announced: dict[str, Diagnosis] = {}  # as the events of this analyzer or an earlier one describe them
        self._outdated: dict[str, Diagnosis] = {}  # as late events of another analyzer describe them

    @property
    def key(self) -> Key:
        return self.attempt.job.key, self.attempt.job.attempt

    @property
    def has_number(self) -> bool:
        """Return whether the attempt's number is final: the database has given it one, or never will."""
        return self.claimed or self.unstorable

    @property
    def has_moved(self) -> bool:
        """Return whether the attempt's agents now report to another analyzer, and no longer to this one."""
        return self.denied_at - self.attempt.received_at > STALE_AFTER_S

    @property
    def is_due(self) -> bool:
        """Return whether the attempt must be saved now. A change of only its counters can wait."""
        summary, reconnects = self.snapshot.summary, self.monitor.reconnects
        if self.unstorable or self.has_moved:
            return False
        if not self.claimed or self.saved is None or self.unsaved or self._outdated:
            return True
        if reconnects.waiting and reconnects.waited_s:
            return True
        if summary is self.saved:
            return False
        counters = {name: getattr(self.saved, name) for name in _COUNTERS}
        return summary.model_copy(update={} if summary.ended_at else counters) != self.saved

    @property
    def end_is_saved(self) -> bool:
        """Return whether the attempt has ended and is fully saved, or can never be saved."""
        return self.unstorable or bool(self.saved and self.saved.ended_at and not self.unsaved)

    def diagnoses(self) -> list[Diagnosis]:
        """List the latest version of each diagnosis, including unsaved old ones that the monitor no longer keeps."""
        return [*self._only_unsaved(), *self.snapshot.diagnoses]

    def stored_job(self) -> StoredJob:
        """Return the attempt's row. Include its processes, which can be many, only if there are new ones."""
        monitor, grown = self.monitor, len(self.attempt.processes) != self.saved_processes
        processes, births = (dict(self.attempt.processes), monitor.births()) if grown else (None, {})
        stall_limit_s = monitor.ledger.stall_limit.seconds
        return StoredJob(self.snapshot.summary, processes, stall_limit_s, births, monitor.reconnects.waited_s)

    def note(self, review: Review) -> None:
        self.snapshot = review.snapshot
        self.unsaved.update((diagnosis.id, diagnosis) for diagnosis in review.changes)
        if (excess := len(self.unsaved) - _MAX_UNSAVED_DIAGNOSES) > 0:
            for old in sorted(self.unsaved.values(), key=lambda diagnosis: diagnosis.state == "open")[:excess]:
                del self.unsaved[old.id]

    def note_claimed(self, stored: StoredAttempt, now: float) -> None:
        """Pass the attempt's stored history to its monitor, and work out which diagnoses still need saving."""
        older, epoch_s, claimed_before = self._only_unsaved(), self.monitor.epoch_s, self.monitor.restored
        self.monitor.restore(stored, now, self.announced)
        self.snapshot = self.monitor.snapshot()
        step_s, in_store = self.monitor.epoch_s - epoch_s, {one.id: one for one in stored.diagnoses}
        older = [shifted(one, step_s).model_copy(update={"attempt": stored.number}) for one in older]
        latest = [*older, *self.snapshot.diagnoses]
        self.unsaved = {one.id: one for one in latest if in_store.get(one.id) != one}
        self.newly_saved = {one.id: one for one in latest if one.id in in_store}
        # Another analyzer may have announced that the job ended, since this one last announced anything.
        ended_elsewhere = {id: one for id, one in in_store.items() if one.resolution == "job_ended"}
        self.announced = in_store | self.announced | (ended_elsewhere if claimed_before else {})
        self.claimed, self.saved, self.denied_at = True, stored.summary, -math.inf

    def note_saved(self, job: StoredJob, diagnoses: Mapping[str, Diagnosis]) -> None:
        """Record a finished write. A diagnosis that changed again during the write stays unsaved."""
        self.saved = job.summary
        self.saved_processes = len(job.processes) if job.processes else self.saved_processes
        self.newly_saved |= diagnoses
        self.unsaved = {id: one for id, one in self.unsaved.items() if diagnoses.get(id) is not one}

    def take_changes(self) -> list[Change]:
        """Return the changes that have no event yet. The caller must make events of them."""
        announced, self.announced = self.announced, {one.id: one for one in self.diagnoses()}
        new, outdated, self._outdated = list(changes(announced, self.announced)), self._outdated, {}
        wrong = (outdated.keys() & self.announced.keys()).difference(change.diagnosis.id for change in new)
        return [*new, *changes({id: outdated[id] for id in wrong}, {id: self.announced[id] for id in wrong})]

    def note_late(self, latest: Mapping[str, Event]) -> None:
        """Note the `latest` event of each diagnosis from another analyzer, so that an outdated one gets corrected."""
        self._outdated |= {id: latest[id].parse_diagnosis() for id in self.announced if id in latest}

    def _only_unsaved(self) -> list[Diagnosis]:
        kept = {diagnosis.id for diagnosis in self.snapshot.diagnoses}
        return [diagnosis for diagnosis in self.unsaved.values() if diagnosis.id not in kept]
