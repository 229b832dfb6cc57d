"""The analyzer's working memory: the attempts that it follows, their diagnoses, and what the store still lacks."""

import logging
import math
import time
from dataclasses import dataclass, field

from ccld_proto.v1 import telemetry_pb2 as wire

from ._ledger import Ledger
from ._report import Diagnosis, JobSummary, Report, moment
from .diagnosis._blind_spots import blind_spots
from .ingest._attempts import Attempt, Attempts
from .ingest._batches import apply_batch
from .ingest._requests import Downlinks
from .state._job import STALE_AFTER_S, Job
from .store._store import Changes, Store, StoredJob

_log = logging.getLogger("ccld.analyzer")

# Longer than an agent keeps a dead ring, so that a ring that is reported again is recognised.
ENDED_JOB_KEPT_S = 900.0
SILENT_JOB_ENDS_S = 3600.0
# After a longer gap between reviews, the analyzer was the one that was silent, and batches are still on their way.
_LONGEST_GAP_S = 2.0
_LARGEST_COUNT = 2**63 - 1


@dataclass
class _Followed:
    ledger: Ledger
    summary: JobSummary
    ended_at: float | None = None
    stop: bool = False
    broken: bool = False


@dataclass
class Analyzer:
    attempts: Attempts = field(default_factory=Attempts)
    unsaved: Changes = field(default_factory=Changes)
    stopping_runs: set[str] = field(default_factory=set)  # runs that asked for their job to be stopped if it hangs
    batches: int = 0
    reviews: int = 0
    downlinks: Downlinks = field(default_factory=Downlinks)
    _followed: dict[Attempt, _Followed] = field(default_factory=dict)
    _reviewed_at: float = math.inf
    _deaf_until: float = -math.inf

    @property
    def agents(self) -> int:
        return len(self.downlinks)

    def restore(self, store: Store) -> None:
        now, unix_s = time.monotonic(), time.time()
        self.attempts.next_numbers.update(store.next_attempt_numbers())
        for stored, diagnoses in store.recent_jobs(moment(unix_s - ENDED_JOB_KEPT_S)):
            summary = stored.summary
            job = Job(summary.job or "", summary.attempt or 0, summary.world_size)
            born_at = now - (unix_s - summary.started_at.timestamp()) if summary.started_at else now
            attempt = Attempt(job, stored.launch, born_at, now, summary.name or "", summary.user or "")
            attempt.processes, attempt.closed = dict(stored.processes), summary.state == "ended"
            self.attempts.add(attempt)
            followed = self._followed[attempt] = _Followed(Ledger(job, stored.launch), summary)
            for diagnosis in diagnoses:
                followed.ledger.restore(diagnosis, now)

    def take(self, batch: wire.Batch) -> None:
        self.batches += 1
        apply_batch(self.attempts, batch, time.monotonic())

    def review(self) -> None:
        now, unix_s = time.monotonic(), time.time()
        if now - self._reviewed_at > _LONGEST_GAP_S:
            self._deaf_until = now + STALE_AFTER_S
        self._reviewed_at, self.reviews = now, self.reviews + 1
        for attempt in self.attempts:
            if attempt not in self._followed:
                self._followed[attempt] = _Followed(Ledger(attempt.job, attempt.launch), JobSummary())
            followed = self._followed[attempt]
            if followed.ended_at is None or attempt.heard_at >= followed.ended_at:
                self._review(attempt, followed, now, unix_s)
            elif now - followed.ended_at > ENDED_JOB_KEPT_S:
                self.attempts.remove(attempt)
                self.downlinks.forget(attempt)
                del self._followed[attempt]
        self.downlinks.ask((attempt, followed.ledger.wishes) for attempt, followed in self._followed.items())

    def summaries(self) -> list[tuple[JobSummary, list[Diagnosis]]]:
        return [(followed.summary, followed.ledger.diagnoses) for followed in self._followed.values()]

    def verdicts(self, run: str) -> tuple[Report | None, bool, int]:
        """The report on a run's latest attempt with the diagnoses of them all, whether to stop, and unseen ranks."""
        attempts = sorted((a for a in self._followed if run in a.runs), key=lambda attempt: attempt.born_at)
        if not attempts:
            return None, False, 0
        diagnoses = [diagnosis for attempt in attempts for diagnosis in self._followed[attempt].ledger.diagnoses]
        latest, followed = attempts[-1], self._followed[attempts[-1]]
        report = Report(**dict(followed.summary), diagnoses=diagnoses[::-1])
        return report, any(self._followed[attempt].stop for attempt in attempts), _ranks_elsewhere(latest)

    def _review(self, attempt: Attempt, followed: _Followed, now: float, unix_s: float) -> None:
        ended = attempt.over or now - attempt.heard_at > SILENT_JOB_ENDS_S
        followed.ended_at = now if ended else None
        if attempt.closed:
            return
        try:
            changed = followed.ledger.review(now, unix_s, ended=ended, deaf=now < self._deaf_until)
            if followed.ledger.wishes.calls:  # a mismatch in the job's last moments is still being looked up
                followed.ended_at = None
        except Exception:  # one job's state must not blind us to the others
            if not followed.broken:
                _log.exception("Job %s could not be diagnosed. Please report this as a bug.", attempt.job.key)
            followed.broken, changed = True, []
        self.unsaved.diagnoses.update((diagnosis.id, diagnosis) for diagnosis in changed)
        followed.stop |= followed.ledger.should_stop and not attempt.runs.isdisjoint(self.stopping_runs)
        summary = _summarize(attempt, followed.summary, ended, now, unix_s)
        if summary != followed.summary:
            followed.summary = summary
            stored = StoredJob(summary, attempt.launch, dict(attempt.processes))
            self.unsaved.jobs[attempt.job.key, attempt.job.attempt] = stored


def _summarize(attempt: Attempt, earlier: JobSummary, ended: bool, now: float, unix_s: float) -> JobSummary:
    job, ranks = attempt.job, attempt.job.ranks.values()
    heard = any(not rank.gone and not rank.silent(now) for rank in ranks)
    return JobSummary(
        job=job.key,
        name=attempt.name or None,
        attempt=job.attempt,
        user=attempt.user or None,
        world_size=job.world_size,
        ranks_seen=len(attempt.processes),
        # Just after a restart, only some of the ranks have been heard from again.
        operations=min(max(sum(rank.operations for rank in ranks), earlier.operations), _LARGEST_COUNT),
        dropped_records=min(max(sum(rank.dropped_records for rank in ranks), earlier.dropped_records), _LARGEST_COUNT),
        blind_spots=blind_spots(job) or earlier.blind_spots,
        state="ended" if ended else "running" if heard else "silent",
        started_at=earlier.started_at or moment(max(unix_s - (now - attempt.born_at), 0)),
        ended_at=(earlier.ended_at or moment(unix_s)) if ended else None,
    )


def _ranks_elsewhere(attempt: Attempt) -> int:
    unseen = (attempt.job.world_size or 0) - len(attempt.processes)
    if attempt.job.local_world_size:
        return unseen if attempt.job.local_world_size < (attempt.job.world_size or 0) else 0
    # With no word from the launcher, a rank that is unseen once the job is under way is not on its way here.
    under_way = any(member.completed > 1 for rank in attempt.job.ranks.values() for member in rank.members.values())
    return unseen if under_way and attempt.heard_at - attempt.born_at > 3 else 0
