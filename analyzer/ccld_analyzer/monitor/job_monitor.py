"""An attempt as the analyzer follows it: what has been concluded, what of that is saved, and what may be shown."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..ingest.attempts import Attempt
from ..schema.events import Event, changes
from ..schema.report import Diagnosis, JobSummary, shifted
from ..schema.resolutions import reopen
from ..state.job import Job
from ..store.claims import Grant
from .ledger import Ledger
from .views.roster import Recorder
from .views.time_sheet import TimeSheet

# Agents try again every few seconds. When no more of a job's ranks have been heard for this long, no more will be.
_GATHERED_AFTER_S = 8.0
# Of one attempt, while the database is away. The oldest that is resolved goes first.
MOST_UNSAVED_DIAGNOSES = 512
# A rank's age reaches the analyzer up to this late.
_SAME_CLOCK_S = 5.0
_COUNTERS = ("operations", "dropped_records", "last_heard_at")


@dataclass(eq=False)
class Followed:
    attempt: Attempt
    ledger: Ledger
    # Added to the monotonic clock, it gives all of the attempt's Unix times, so no step of the wall clock parts them.
    epoch_s: float
    summary: JobSummary = field(default_factory=JobSummary)
    recorder: Recorder = field(default_factory=Recorder)
    time_sheet: TimeSheet | None = None  # until it is closed
    ended_at: float | None = None  # moves on while its dead ranks are still reported
    over_since: float | None = None
    stop: bool = False
    broken: bool = False
    claimed: bool = False  # the database has given it its number, and takes this analyzer's word on it
    was_claimed: bool = False
    unstorable: bool = False
    saved: JobSummary | None = None
    saved_processes: int = 0
    unsaved: dict[str, Diagnosis] = field(default_factory=dict)
    # A diagnosis is shown once it is saved, so that it outlives the analyzer, or once the database has failed.
    shown: dict[str, Diagnosis] = field(default_factory=dict)
    shown_stop: bool = False
    gathering: bool = False  # it ran before this analyzer heard it, and its agents are still connecting
    gathered_s: float = 0.0  # for which this analyzer and those just before it have waited for a new rank, in vain
    announced: dict[str, Diagnosis] = field(default_factory=dict)  # by this analyzer or an earlier one
    _stale: dict[str, Diagnosis] = field(default_factory=dict)  # as late events of another analyzer describe them
    _heard_alive: bool = False
    _gathered_before: dict[int, float] = field(default_factory=dict)  # by the number of ranks that were known then
    _ranks_heard: int = 0
    _grew_at: float = -math.inf

    @property
    def is_due(self) -> bool:
        """Whether the database lacks more than its counters."""
        if self.unstorable:
            return False
        if (
            not self.claimed
            or self.saved is None
            or self.unsaved
            or self._stale
            or (self.gathering and self.gathered_s)
        ):
            return True
        if self.summary is self.saved:
            return False
        counters = {name: getattr(self.saved, name) for name in _COUNTERS}
        return self.summary.model_copy(update={} if self.summary.ended_at else counters) != self.saved

    @property
    def end_is_saved(self) -> bool:
        """Whether the database has all that it will ever take of the attempt."""
        return self.unstorable or bool(self.saved and self.saved.ended_at and not self.unsaved)

    def gather(self, now: float, listening_since: float) -> None:
        attempt, heard = self.attempt, len(self.attempt.job.ranks)
        if heard > self._ranks_heard:
            self._ranks_heard, self._grew_at = heard, now
        self._heard_alive = self._heard_alive or not attempt.job.rank_table.gone.all()
        known = len(attempt.processes)
        expected = max(attempt.job.world_size or 0, known) if attempt.born_at < listening_since else known
        # A rank that no analyzer has heard must be missed in the end, however often the analyzer restarts.
        waited_s = now - self._grew_at + (self._gathered_before.get(known, 0.0) if heard >= known else 0.0)
        self.gathering = heard < expected and waited_s < _GATHERED_AFTER_S and not attempt.closed
        if heard >= known:  # an analyzer that has had the time to wait by itself hands nothing on
            self.gathered_s = waited_s if heard < expected and now - self._grew_at < _GATHERED_AFTER_S else 0.0

    def note(self, changed: list[Diagnosis]) -> None:
        self.unsaved.update((diagnosis.id, diagnosis) for diagnosis in changed)
        if (excess := len(self.unsaved) - MOST_UNSAVED_DIAGNOSES) > 0:
            for old in sorted(self.unsaved.values(), key=lambda diagnosis: diagnosis.state == "open")[:excess]:
                del self.unsaved[old.id]

    def show(self, *, unsaved_too: bool) -> list[Diagnosis]:
        """Brings `shown` up to date, and returns it."""
        if not (self.shown or self.unsaved):
            return []
        if unsaved_too or self.unstorable:
            self.shown |= self.unsaved
        held = self._only_unsaved() + self.ledger.diagnoses
        self.shown = {one.id: self.shown[one.id] for one in held if one.id in self.shown}
        self.shown_stop = self.stop and (self.shown_stop or self.unsaved.keys() <= self.shown.keys())
        return list(self.shown.values())

    def news(self) -> list[tuple[str, Diagnosis]]:
        """Return the events since the last call. The caller is about to save or show all of the diagnoses."""
        announced, self.announced = self.announced, self.shown | self.unsaved
        news, stale, self._stale = list(changes(announced, self.announced)), self._stale, {}
        uncorrected = (stale.keys() & self.announced.keys()).difference(one.id for _, one in news)
        return [*news, *changes({id: stale[id] for id in uncorrected}, {id: self.announced[id] for id in uncorrected})]

    def note_late(self, latest: Mapping[str, Event]) -> None:
        """Have the next news correct another analyzer's `latest` events, by diagnosis, which may follow newer ones."""
        self._stale |= {id: latest[id].parse_diagnosis() for id in self.announced if id in latest}

    def births(self) -> dict[int, int]:
        """Return when each rank began, in Unix seconds. They let the next analyzer find the attempt's clock."""
        return {number: round(rank.born_at + self.epoch_s) for number, rank in self.attempt.job.ranks.items()}

    def close(self, now: float) -> None:
        """Lets go of its ranks. What is left recognises its processes, and answers `ccld run`."""
        job = self.attempt.job
        self.attempt.job = Job(job.key, job.attempt, job.world_size, local_world_size=job.local_world_size)
        self.attempt.closed, self.gathering, self.time_sheet = True, False, None
        self.note(self.ledger.close(self.attempt.job, now + self.epoch_s))
        job.dissolve()

    def adopt(self, grant: Grant, now: float) -> None:
        """Takes on the attempt's number, and what was stored of it before this analyzer heard it."""
        attempt, stored, past = self.attempt, grant.summary, grant.diagnoses
        attempt.job.attempt = grant.number
        self.summary = self.summary.model_copy(update={"attempt": grant.number})
        self.saved = stored
        lives = not attempt.job.rank_table.gone.all()
        over = stored is not None and stored.state == "ended" and not (lives or self.was_claimed)
        dropped: set[str] = set()
        if stored is not None and not self.was_claimed:
            self._take_on_clock(grant.births, stored, now)
            self.summary = stored if over else _continued(self.summary, stored)
            if not (over or attempt.closed) and self.summary.ended_at:  # it ends with its diagnoses, at the next review
                self.summary = self.summary.model_copy(update={"state": "running", "ended_at": None, "time": None})
            self.ended_at = now if over or attempt.closed else None
            self.over_since = (self.over_since or now) if self.ended_at else None
            self.ledger.rhythm.recall(grant.patience_s, now)
            self.gathered_s, self._gathered_before = grant.gathered_s, {len(grant.processes): grant.gathered_s}
            # What was found without the attempt's past is found again with it.
            dropped = set() if attempt.closed else self.unsaved.keys() - self.shown.keys()
            dropped |= self.ledger.outranked_by(past)
            if over and not self._heard_alive:  # its dead ranks tell less than the analyzer that saw them die
                dropped, self.unsaved = {one.id for one in self.ledger.diagnoses}, {}
        older = [one.model_copy(update={"attempt": grant.number}) for one in self._only_unsaved()]
        self.ledger.adopt([reopen(one) for one in past] if lives else past, dropped, now, stored)
        if over or attempt.closed:
            self.close(now)
        in_store, diagnoses = {one.id: one for one in past}, older + self.ledger.diagnoses
        self.unsaved = {one.id: one for one in diagnoses if in_store.get(one.id) != one}
        self.shown = {one.id: one for one in diagnoses if one.id in in_store or one.id in self.shown}
        # Another analyzer may have taken the job for ended, and said so, since this one last announced anything.
        ended_elsewhere = {one.id: one for one in past if self.was_claimed and one.resolution == "job_ended"}
        self.announced = in_store | self.announced | ended_elsewhere
        self.claimed = self.was_claimed = True

    def _take_on_clock(self, births: dict[int, int], stored: JobSummary, now: float) -> None:
        """Go on by the clock of the attempt's stored times, if the wall clock has been set since they were taken."""
        ranks, epoch_s = self.attempt.job.ranks, self.epoch_s
        by_age = next((births[number] - rank.born_at for number, rank in ranks.items() if number in births), epoch_s)
        if abs(by_age - epoch_s) > _SAME_CLOCK_S:
            epoch_s = by_age
        if stored.last_heard_at:
            epoch_s = max(epoch_s, stored.last_heard_at.timestamp() - now)
        if step_s := epoch_s - self.epoch_s:
            self.epoch_s += step_s
            self.summary, self.time_sheet = shifted(self.summary, step_s), None
            self.unsaved = {id: shifted(one, step_s) for id, one in self.unsaved.items()}
            self.ledger.shift(step_s)

    def _only_unsaved(self) -> list[Diagnosis]:
        """Those that the ledger has let go of."""
        held = {diagnosis.id for diagnosis in self.ledger.diagnoses}
        return [diagnosis for diagnosis in self.unsaved.values() if diagnosis.id not in held]


def _continued(summary: JobSummary, stored: JobSummary) -> JobSummary:
    totals = ("ranks_seen", "operations", "dropped_records")
    return summary.model_copy(
        update={name: max(getattr(summary, name), getattr(stored, name)) for name in totals}
        | {"started_at": stored.started_at, "blind_spots": summary.blind_spots or stored.blind_spots}
        | {"last_heard_at": max(filter(None, (summary.last_heard_at, stored.last_heard_at)), default=None)}
    )
