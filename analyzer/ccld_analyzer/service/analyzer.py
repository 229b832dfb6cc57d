"""The analyzer's working memory: the attempts that it follows, and their diagnoses."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from ccld_proto.v1 import telemetry_pb2 as wire

from ..ingest.attempts import Attempt, Attempts
from ..ingest.inbox import Inbox
from ..monitor.job_monitor import Followed
from ..monitor.ledger import Ledger
from ..monitor.snapshot import ENDED_JOB_KEPT_S, JobSnapshot
from ..monitor.summaries import last_heard_s, summarize, with_time
from ..monitor.views.roster import Recorder, Roster
from ..monitor.views.time_sheet import TimeSheet
from ..monitor.witnesses import Witnesses
from ..schema.report import Diagnosis, JobSummary, Report
from ..schema.time_report import TimeReport
from ..state.ranks import STALE_AFTER_S
from ..store.upkeep import SILENT_JOB_ENDS_S
from .downlinks import Downlinks
from .load import Load

_log = logging.getLogger("ccld.analyzer")

# Until then an ended attempt keeps its ranks, for the last words of a node that is late.
ENDED_JOB_OPEN_S = 60.0
MOST_ENDED_JOBS = 4096
# In the rosters of ended attempts, at up to 1 KB each. The attempts that ended last keep theirs.
_MOST_ENDED_RANKS = 65_536
# When a review is later than this, the analyzer was the one that was silent, and batches are still on their way.
_LONGEST_DELAY_S = 1.5


@dataclass
class Analyzer:
    private: bool = False  # it is inside one `ccld run`, and advises only that run's user
    attempts: Attempts = field(default_factory=Attempts)
    stopping_runs: set[str] = field(default_factory=set)  # runs that asked for their job to be stopped if it hangs
    batches: int = 0
    reviews: int = 0
    downlinks: Downlinks = field(default_factory=Downlinks)
    round_s: float = 0.5  # from one review to the next, as planned
    load: Load = field(default_factory=Load)
    witnesses: Witnesses = field(default_factory=Witnesses)
    # Those who keep a database set these four. Attempts that began before `listening_since` are heard bit by bit.
    listening_since: float = -math.inf
    inherited: list[tuple[JobSummary, list[Diagnosis]]] = field(default_factory=list)  # not heard since a restart
    may_show_unsaved: Callable[[], bool] = lambda: True  # asked after each review
    save_later: Callable[[Followed], None] = lambda _: None  # gets an attempt that is being forgotten
    page_url: str = ""  # for `ccld run` to print
    _followed: dict[Attempt, Followed] = field(default_factory=dict)
    _departed: list[Followed] = field(default_factory=list)  # forgotten early, and kept only for their rosters
    _summaries: list[tuple[JobSummary, list[Diagnosis]]] = field(default_factory=list)
    _rosters: dict[tuple[str, int], Roster] = field(default_factory=dict)
    _time_sheets: dict[tuple[str, int], TimeSheet] = field(default_factory=dict)
    _reviewed_at: float = math.inf
    _deaf_until: float = -math.inf

    def __post_init__(self) -> None:
        self.inbox = Inbox(self.attempts)

    @property
    def agents(self) -> int:
        return len(self.downlinks)

    @property
    def followed(self) -> Collection[Followed]:
        return self._followed.values()

    def take(self, batch: wire.Batch, lag_s: float = 0.0) -> str:
        """Returns why some of its ranks are not followed, if so."""
        self.batches += 1
        return self.inbox.take(batch, time.monotonic(), lag_s)

    def review(self) -> None:
        now, unix_s = time.monotonic(), time.time()
        self.inbox.settle(now)
        self.inbox.shedding = self.load.shedding
        if self.load.lagging or now - self._reviewed_at > self.round_s + _LONGEST_DELAY_S:
            self._deaf_until = now + STALE_AFTER_S
        self._reviewed_at, self.reviews = now, self.reviews + 1
        for attempt in self.attempts:
            if attempt not in self._followed:
                ledger = Ledger(attempt.job, attempt.launch, attempt.processes)
                self._followed[attempt] = Followed(attempt, ledger, epoch_s=unix_s - now)
            followed = self._followed[attempt]
            if followed.ended_at is None or attempt.received_at >= followed.ended_at:
                self._review(attempt, followed, now, now + followed.epoch_s)
        self._retire(now)
        requests = [(attempt, followed.ledger.requests) for attempt, followed in self._followed.items()]
        self.downlinks.ask(requests, shedding=self.load.shedding, keep=list(self._rings_to_keep()))
        if self.may_show_unsaved():
            self.show(unsaved_too=True)

    def show(self, *, unsaved_too: bool) -> None:
        # Only the database can tell whether a new attempt is an inherited one, so until then just one is listed.
        inherited_keys, replaced, own = {summary.job for summary, _ in self.inherited}, set(), []
        for followed in self._followed.values():
            shown = followed.show(unsaved_too=unsaved_too)
            if (key := followed.attempt.job.key) in inherited_keys and not (followed.claimed or followed.unstorable):
                if not shown and (followed.gathering or not unsaved_too):  # it has no verdicts of its own yet
                    continue
                replaced.add(key)
            own.append((followed.summary, shown))
        self._summaries = [pair for pair in self.inherited if pair[0].job not in replaced] + own
        # Until the database has numbered it, a new attempt goes by 0, which may be an earlier one's number.
        numbered = [
            ((followed.attempt.job.key, followed.attempt.job.attempt), followed)
            for followed in (*self._departed, *self._followed.values())
            if followed.claimed or followed.unstorable or unsaved_too
        ]
        self._rosters = {key: roster for key, followed in numbered if (roster := followed.recorder.roster)}
        self._time_sheets = {key: sheet for key, followed in numbered if (sheet := followed.time_sheet)}

    def forget(self, followed: Followed) -> None:
        if self._followed.pop(followed.attempt, None):
            self.attempts.remove(followed.attempt)
            self.downlinks.forget(followed.attempt)

    def summaries(self) -> list[tuple[JobSummary, list[Diagnosis]]]:
        """As of the last review. Any thread may call it."""
        return self._summaries

    def snapshots(self) -> list[JobSnapshot]:
        return [
            JobSnapshot(job, diagnoses, self._rosters.get((job.job or "", job.attempt or 0)))
            for job, diagnoses in self._summaries
        ]

    def find(self, job: str, attempt: int) -> JobSnapshot:
        key = job, attempt
        diagnoses = [
            one for summary, shown in self._summaries if (summary.job, summary.attempt) == key for one in shown
        ]
        return JobSnapshot(JobSummary(job=job), diagnoses, self._rosters.get(key), self._time_sheets.get(key))

    def rosters(self) -> dict[tuple[str, int], Roster]:
        """By job and attempt. Any thread may call it."""
        return self._rosters

    def time_sheets(self) -> dict[tuple[str, int], TimeSheet]:
        """By job and attempt. Any thread may call it."""
        return self._time_sheets

    def verdicts(self, run: str) -> tuple[Report | None, bool, int]:
        """The report on a run's latest attempt with the diagnoses of them all, whether to stop, and unseen ranks."""
        attempts = sorted((a for a in self._followed if run in a.runs), key=lambda attempt: attempt.born_at)
        if not attempts:
            return None, False, 0
        diagnoses = [diagnosis for attempt in attempts for diagnosis in self._followed[attempt].shown.values()]
        latest, followed = attempts[-1], self._followed[attempts[-1]]
        report = Report(**dict(followed.summary), diagnoses=diagnoses[::-1])
        return report, any(self._followed[attempt].shown_stop for attempt in attempts), _ranks_elsewhere(latest)

    def time_so_far(self, attempt: Attempt) -> TimeReport | None:
        followed = self._followed.get(attempt)
        return followed.time_sheet.report(followed.summary) if followed and followed.time_sheet else None

    def _review(self, attempt: Attempt, followed: Followed, now: float, unix_s: float) -> None:
        followed.gather(now, self.listening_since)
        ended = (attempt.over and not followed.gathering) or now - attempt.received_at > SILENT_JOB_ENDS_S
        followed.ended_at = now if ended else None
        if attempt.closed:
            return
        if not followed.gathering:  # part of a job would show ranks as missing that are only not heard yet
            with _contained(followed):
                self._diagnose(attempt, followed, ended, now, unix_s)
        with _contained(followed):
            followed.recorder.note(attempt.job, now, unix_s, ended=ended, deaf=now < self._deaf_until)
        summary = summarize(attempt, followed.summary, ended, now, unix_s, shedding=self.load.shedding)
        with _contained(followed):
            summary = with_time(followed, summary, now, unix_s)
        if summary != followed.summary:
            followed.summary = summary

    def _diagnose(self, attempt: Attempt, followed: Followed, ended: bool, now: float, unix_s: float) -> None:
        changed = followed.ledger.review(
            now,
            unix_s,
            ended=ended,
            deaf=now < self._deaf_until,
            shedding=self.load.shedding,
            heard_s=last_heard_s(attempt, followed.summary, now, unix_s),
            witnesses=None if self.private else self.witnesses,
        )
        if followed.ledger.requests.calls:  # a mismatch in the job's last moments is still being looked up
            followed.ended_at = None
        followed.note(changed)
        self.witnesses.note(changed, now)
        followed.stop &= followed.ledger.stop_stands
        followed.stop |= followed.ledger.should_stop and not attempt.runs.isdisjoint(self.stopping_runs)

    def _rings_to_keep(self) -> Iterator[int]:
        """Yield the dead processes without whose rings the next analyzer would never see their attempt end."""
        saves = self.listening_since > -math.inf
        for attempt, followed in self._followed.items():
            if followed.ended_at is None or (saves and not followed.end_is_saved):
                ranks = attempt.job.rank_table
                yield from (attempt.processes[number] for number in ranks.number[ranks.dead].tolist())

    def _retire(self, now: float) -> None:
        ended, ranks, departed = [], 0, []
        for followed in (*self._departed, *self._followed.values()):
            if followed.ended_at is None:
                followed.over_since = None
            else:
                followed.over_since = followed.over_since or now
                ended.append((now - followed.over_since, followed))
        for place, (ended_s, followed) in enumerate(sorted(ended, key=lambda pair: pair[0])):
            keep = ended_s <= ENDED_JOB_KEPT_S and place < MOST_ENDED_JOBS
            ranks += followed.recorder.roster.weight if followed.recorder.roster else 0
            if followed.recorder.roster and (ranks > _MOST_ENDED_RANKS or not keep):
                followed.recorder = Recorder()
            if not followed.attempt.closed and (ended_s > ENDED_JOB_OPEN_S or not keep):
                # A rank that was not seen to die may be heard again. The database will then say whose it is.
                keep &= bool(followed.attempt.job.rank_table.dead.all())
                followed.close(now)
            if not keep and followed.attempt in self._followed:
                self.forget(followed)
                self.save_later(followed)
                if not followed.claimed:  # it is listed while it waits for the database
                    self.inherited = [pair for pair in self.inherited if pair[0].job != followed.attempt.job.key]
            if followed.recorder.roster and followed.attempt not in self._followed:
                departed.append(followed)
        self._departed = departed[::-1]  # an attempt that was heard again shows as it last ended


@contextlib.contextmanager
def _contained(followed: Followed) -> Iterator[None]:
    """One job's state must not blind us to the others."""
    try:
        yield
    except Exception:
        if not followed.broken:
            _log.exception("Job %s could not be reviewed. Please report this as a bug.", followed.attempt.job.key)
        followed.broken = True


def _ranks_elsewhere(attempt: Attempt) -> int:
    unseen = (attempt.job.world_size or 0) - len(attempt.processes)
    if attempt.job.local_world_size:
        return unseen if attempt.job.local_world_size < (attempt.job.world_size or 0) else 0
    # With no word from the launcher, a rank that is unseen once the job is under way is not on its way here.
    under_way = (attempt.job.member_table.completed > 1).any()
    return unseen if under_way and attempt.received_at - attempt.born_at > 3 else 0
