"""An incident is one fault over time. This decides which findings continue it or result from it, and when it ends."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from signal import SIGABRT
from typing import Any

import numpy as np

from ..diagnosis.finding import Finding
from ..schema.report import Diagnosis, shifted
from ..schema.verdicts import MISMATCHES, SILENCES, Severity, Verdict, VerdictClass
from ..state.columns import Column
from ..state.job import Job
from ..state.ranks import Ending, Rank

# A rank that has made no call for this long is taken to be blocked.
_BLOCKED_S = 2.0
# After a restart, the analyzer must see this many steps before it can tell that a slowdown is over.
_STEPS_TO_RELEARN = 32
# A stored diagnosis is renewed every 5 s, and its times are whole seconds.
_SAME_WAIT_S = 7.0
# If a slowdown was not found for longer than this, the rest of the gap does not count towards its cost.
_MAX_COSTED_GAP_S = 5.0
# If a job sent nothing for longer than this, ccld does not assume that an incident lasted through the gap.
_MAX_SILENT_GAP_S = 10.0


@dataclass(eq=False)
class Incident:
    job: Job
    diagnosis: Diagnosis
    may_resolve_at: float
    renewed_at: float
    lasted_until_s: float  # as far as is known, in Unix seconds
    opened_at: float = -math.inf
    stored_operations: float = math.inf  # the job's operation count, as an earlier analyzer saved it
    memory: Mapping[Hashable, Any] = field(default_factory=dict)
    cost_s: float | None = None  # the time that a slowdown has cost each rank so far
    paused_s: float = 0.0  # how much of the incident's time the whole job was paused
    _costed_at: float = 0.0
    _progress: tuple[int, int] | None = None

    @property
    def open(self) -> bool:
        return self.diagnosis.state == "open"

    @property
    def slow(self) -> bool:
        return self.diagnosis.slowdown is not None

    @property
    def about_silence(self) -> bool:
        return self.diagnosis.verdict in SILENCES

    @property
    def named(self) -> set[int]:
        return {named.rank for named in self.diagnosis.culprits + self.diagnosis.suspects if named.rank is not None}

    @property
    def involved(self) -> set[int]:
        everybody = self.diagnosis.verdict is Verdict.ALL_STALLED
        return set(self.job.ranks) if everybody else self.named | set(self.diagnosis.waiting)

    @property
    def restored(self) -> bool:
        """Return whether the incident came from the database, where an earlier analyzer saved it."""
        return self.opened_at == -math.inf

    def confirm(self) -> None:
        """Record the ranks' progress so far. The incident can end only once they have got further than this."""
        self._progress = self._count_progress()

    def note_time(self, alive_s: float, unix_s: float, *, found: bool) -> None:
        """Extend the incident to the job's last report, if a rule `found` the fault again or telemetry had no gap."""
        until_s = unix_s if self.about_silence else alive_s
        if found or until_s - self.lasted_until_s <= _MAX_SILENT_GAP_S:
            self.lasted_until_s = max(self.lasted_until_s, until_s)

    def ended_unseen_before(self, verdict: Verdict, began_s: float) -> bool:
        """Return whether this hang had ended, unobserved, before a new wait began at the Unix time `began_s`."""
        old = self.diagnosis
        if Verdict.EXITED in (verdict, old.verdict) or self.slow or self.about_silence:
            return False
        moved = self._progress is None and sum(self.job.rank_table.operations.tolist()) > self.stored_operations
        since_restart = moved and verdict.cause == old.cause and began_s > old.updated_at.timestamp() + 1
        return since_restart or began_s - self.lasted_until_s > _MAX_SILENT_GAP_S

    def shift(self, step_s: float) -> None:
        self.diagnosis = shifted(self.diagnosis, step_s)
        self.lasted_until_s, self._costed_at = self.lasted_until_s + step_s, self._costed_at + step_s

    def add_cost(self, share: float, unix_s: float) -> None:
        """Add to a slowdown's cost the `share` of time that it has wasted since the last call, or since it began."""
        if self.cost_s is None:
            self.cost_s = share * max(unix_s - (self.diagnosis.info_until or self.diagnosis.started_at).timestamp(), 0)
        else:
            self.cost_s += share * min(max(unix_s - self._costed_at, 0), _MAX_COSTED_GAP_S)
        self._costed_at = unix_s

    def continues(self, stored: Diagnosis) -> bool:
        """Return whether this incident is the `stored` diagnosis, found under a new id during a database outage."""
        named = {rank.rank for rank in stored.culprits + stored.suspects}
        similar = self.diagnosis.cause == stored.cause and (named == self.named or not named.isdisjoint(self.named))
        if self.slow:
            return similar and stored.state == "open"
        began_s = (self.diagnosis.started_at - stored.updated_at).total_seconds()
        return similar and stored.resolution != "recovered" and began_s <= _SAME_WAIT_S

    def knows_less_than(self, stored: Diagnosis) -> bool:
        """Return whether this incident, found after a restart, may be only an effect of the stored culprit's fault."""
        later_death = self.diagnosis.verdict is Verdict.EXITED and stored.verdict is not Verdict.EXITED
        return bool(stored.culprits) and _is_unrecovered_fault(stored) and (later_death or not self.diagnosis.culprits)

    def explains(self, finding: Finding, now: float, *, paired: bool) -> bool:
        """Return whether the finding is only a result of this incident, and so must not replace its verdict.

        After a hang, ranks time out or are killed, and agents fall silent. `paired` says that `pair` matched the two.
        """
        old, ranks = self.diagnosis, self.job.rank_table
        if finding.verdict is Verdict.TELEMETRY_MISSING and self.open and self._progress is None and self.named:
            # The incident was stored before a restart, and some of its ranks have not reported since.
            return not self.involved.isdisjoint(finding.involved)
        stands_alone = finding.slowdown is not None or finding.verdict in {Verdict.GPU_FAULT, *MISMATCHES}
        harmless = self.slow or old.kind == VerdictClass.UNDETERMINED or not _is_unrecovered_fault(old)
        if stands_alone or harmless or not (troubled := ranks.dead | ranks.failed | ranks.silent(now)).any():
            return False
        if (involved := self.involved).isdisjoint(ranks.number[troubled].tolist()):
            return False
        if paired and old.culprits:
            slow_exit = finding.verdict is Verdict.EXITED and self._was_only_slow_to_exit()
            return not ((finding.cause == old.cause or slow_exit) and self.named.issubset(finding.culprits))
        if old.culprits and ranks.timed_out.any():  # after the abort, victims run on and may stop anywhere
            return involved.issuperset(finding.named)
        if paired and (old.verdict, finding.verdict) == (Verdict.SILENT_HOST, Verdict.TELEMETRY_MISSING):
            return any(rank.dead for rank in self._ranks(old.waiting))  # they stopped waiting only because they died
        if finding.verdict is Verdict.EXITED:
            # A silent host's agent may come back and say who died there.
            learns_more = paired and old.verdict in (Verdict.EXITED, Verdict.SILENT_HOST)
            # A rank that was still making calls when it died was not blocked by this incident.
            blocked = all(
                rank.liveness_at > self.opened_at
                and (rank.quiet_s >= _BLOCKED_S or not finding.culprits or self._was_aborted_waiting(rank))
                for rank in self._ranks(finding.named)
            )
            return involved.issuperset(finding.named) and blocked and not learns_more
        vague = not (finding.culprits or finding.kind == VerdictClass.INCONSISTENT)
        return vague and not paired and not involved.isdisjoint(finding.involved)

    def is_over(self, now: float) -> bool:
        involved, ranks = self.involved, self.job.rank_table
        if self.about_silence and (ranks.silent(now) & ~ranks.gone).any():
            return False
        if self._progress is None:  # the analyzer has restarted, and not all ranks have reported yet
            if self.job.ranks and involved <= self.job.ranks.keys():
                self.confirm()
            return False
        if self.about_silence and not involved:
            return True
        if self.slow and not self.memory and 0 < self._steps_seen() < _STEPS_TO_RELEARN:
            return False
        verdict = self.diagnosis.verdict
        if verdict is Verdict.EXITED or verdict in MISMATCHES or (ranks.failed & self._among(involved)).any():
            return False
        return all(moves > earlier for moves, earlier in zip(self._count_progress(), self._progress, strict=True))

    def _was_aborted_waiting(self, rank: Rank) -> bool:
        """Return whether a watchdog aborted the rank while it waited for the culprits.

        The abort ends the rank's operation, so the rank seems to have made progress just before it died.
        """
        stuck = self.diagnosis.culprits and all(one.quiet_s >= _BLOCKED_S for one in self._ranks(self.named))
        return bool(stuck) and rank.signal == SIGABRT and rank.number in self.diagnosis.waiting

    def _was_only_slow_to_exit(self) -> bool:
        """Return whether the stalled culprits were already exiting after an exception when the incident opened."""
        return self.diagnosis.verdict is Verdict.STALLED and all(
            rank.ending is Ending.EXCEPTION
            and not rank.signal
            and rank.liveness_at - rank.quiet_s < self.opened_at
            and rank.has_closed_all
            for rank in self._ranks(self.named)
        )

    def _steps_seen(self) -> int:
        """Count the job's steps that this analyzer has seen. It may have restarted since the slowdown was found."""
        paces = next((rank.paces for rank in self.job.ranks.values() if rank.paces), None)
        return paces[-1].steps - paces[0].steps + 1 if paces else 0

    def _count_progress(self) -> tuple[int, int]:
        """Return two counters: one grows when the culprits call again, and one when the waiting ranks move on."""
        ranks, members, waiting = self.job.rank_table, self.job.member_table, self.diagnosis.waiting
        counted = self._among(waiting) if waiting else np.ones(len(ranks), bool)
        finished = members.timed[np.append(counted, False).take(members.rank)].sum()
        through = int((ranks.operations + 2 * ranks.joins - ranks.joining)[counted].sum()) + int(finished)
        if self.diagnosis.culprits and self.diagnosis.verdict in (Verdict.STALLED, Verdict.BUSY, Verdict.NEVER_JOINED):
            return sum(rank.operations + rank.joins for rank in self._ranks(self.named)), through
        return through, through

    def _among(self, numbers: Iterable[int]) -> Column:
        """Return a mask over the job's rank table that selects these ranks."""
        return np.isin(self.job.rank_table.number, np.fromiter(numbers, np.int64))

    def _ranks(self, numbers: Iterable[int]) -> list[Rank]:
        return [self.job.ranks[number] for number in numbers if number in self.job.ranks]


def pair(findings: list[Finding], incidents: list[Incident]) -> list[tuple[Finding, Incident | None]]:
    """Match each finding with the open incident that it continues, if any, and remove that one from `incidents`."""
    paired: list[Incident | None] = [None] * len(findings)
    for is_same in (_has_the_same_verdict, _names_the_same, _is_refined_by):
        for place, finding in enumerate(findings):
            similar = (incident for incident in incidents if incident.slow == (finding.slowdown is not None))
            if paired[place] is None and (found := next((one for one in similar if is_same(one, finding)), None)):
                paired[place] = found
                incidents.remove(found)
    return list(zip(findings, paired, strict=True))


def _is_unrecovered_fault(diagnosis: Diagnosis) -> bool:
    return diagnosis.severity != Severity.INFO and diagnosis.resolution != "recovered"


def _has_the_same_verdict(incident: Incident, finding: Finding) -> bool:
    same_ranks = not incident.named.isdisjoint(finding.named) or not (incident.named or finding.named)
    return incident.diagnosis.cause == finding.cause and same_ranks


def _names_the_same(incident: Incident, finding: Finding) -> bool:
    return not incident.named.isdisjoint(finding.named) or (incident.about_silence and finding.about_silence)


def _is_refined_by(incident: Incident, finding: Finding) -> bool:
    """Return whether the finding concerns the same ranks as an incident that has no culprit yet.

    An incident that has a culprit is never passed on to another rank.
    """
    if incident.slow:
        return not (incident.diagnosis.culprits or incident.memory.keys().isdisjoint(finding.memory))
    return not (incident.diagnosis.culprits or incident.involved.isdisjoint(finding.involved))
