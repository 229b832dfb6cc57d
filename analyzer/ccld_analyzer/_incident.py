"""One incident: which findings go on with it, which only follow from it, and when it is over."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ._report import Diagnosis
from .diagnosis._finding import CAUSES_OF_SILENCE, Finding
from .state._job import Job, Rank

_HELD_UP_S = 2.0
_STEPS_TO_RELEARN = 32


@dataclass(eq=False)
class Incident:
    job: Job
    diagnosis: Diagnosis
    may_resolve_at: float
    renewed_at: float
    opened_at: float = -math.inf
    memory: Mapping[Hashable, Any] = field(default_factory=dict)
    _moves: tuple[int, int] | None = None

    @property
    def open(self) -> bool:
        return self.diagnosis.state == "open"

    @property
    def slow(self) -> bool:
        return self.diagnosis.slowdown is not None

    @property
    def about_silence(self) -> bool:
        return self.diagnosis.cause in CAUSES_OF_SILENCE

    @property
    def named(self) -> set[int]:
        return {named.rank for named in self.diagnosis.culprits + self.diagnosis.suspects if named.rank is not None}

    @property
    def involved(self) -> set[int]:
        everybody = self.diagnosis.cause == "all_stalled"
        return set(self.job.ranks) if everybody else self.named | set(self.diagnosis.waiting)

    def confirm(self) -> None:
        self._moves = self._count_moves()

    def accounts_for(self, finding: Finding, now: float, *, paired: bool) -> bool:
        """What follows a verdict, as ranks time out and are killed or agents fall silent, does not undo it."""
        old, involved = self.diagnosis, self.involved
        stands_alone = finding.slowdown is not None or finding.cause == "gpu" or finding.cause.endswith("_mismatch")
        harmless = self.slow or old.severity == "info" or old.kind == "undetermined" or old.resolution == "recovered"
        if stands_alone or harmless or not any(r.dead or r.failed or r.silent(now) for r in self._ranks(involved)):
            return False
        if paired and old.culprits:
            return not (finding.cause == old.cause and self.named.issubset(finding.culprits))
        if finding.cause == "exited":
            # A silent host's agent may come back and say who died there.
            learns_more = paired and old.cause in ("exited", "host")
            # One that was still on the move when it died had not been held up by this.
            held_up = all(
                rank.liveness_at > self.opened_at and (rank.quiet_s >= _HELD_UP_S or not finding.culprits)
                for rank in self._ranks(finding.named)
            )
            return involved.issuperset(finding.named) and held_up and not learns_more
        vague = not (finding.culprits or finding.kind == "inconsistent")
        return vague and not paired and not involved.isdisjoint(finding.involved)

    def is_over(self, now: float) -> bool:
        involved = self.involved
        if self.about_silence and any(rank.silent(now) and not rank.gone for rank in self.job.ranks.values()):
            return False
        if self._moves is None:  # the analyzer has restarted, and is still hearing from the ranks
            if self.job.ranks and involved <= self.job.ranks.keys():
                self.confirm()
            return False
        if self.about_silence and not involved:
            return True
        if self.slow and not self.memory and 0 < self._steps_seen() < _STEPS_TO_RELEARN:
            return False
        cause = self.diagnosis.cause
        if cause == "exited" or cause.endswith("_mismatch") or any(rank.failed for rank in self._ranks(involved)):
            return False
        return all(moves > earlier for moves, earlier in zip(self._count_moves(), self._moves, strict=True))

    def _steps_seen(self) -> int:
        """By this analyzer, which may have restarted since the slowdown was found."""
        paces = next((rank.vitals.paces for rank in self.job.ranks.values() if rank.vitals.paces), None)
        return paces[-1].steps - paces[0].steps + 1 if paces else 0

    def _count_moves(self) -> tuple[int, int]:
        """Totals that grow when the culprits call again, and when those that waited get through."""
        through = sum(map(_passages, self._ranks(self.diagnosis.waiting or self.job.ranks)))
        if self.diagnosis.culprits and self.diagnosis.cause in ("stalled", "busy", "never_joined"):
            return sum(rank.operations + rank.joins for rank in self._ranks(self.named)), through
        return through, through

    def _ranks(self, numbers: Iterable[int]) -> list[Rank]:
        return [self.job.ranks[number] for number in numbers if number in self.job.ranks]


def pair(findings: list[Finding], incidents: list[Incident]) -> list[tuple[Finding, Incident | None]]:
    """Each finding with the open incident that it goes on with. Those are taken out of `incidents`."""
    paired: list[Incident | None] = [None] * len(findings)
    for is_same in (_has_the_same_verdict, _names_the_same, _is_refined_by):
        for place, finding in enumerate(findings):
            alike = (incident for incident in incidents if incident.slow == (finding.slowdown is not None))
            if paired[place] is None and (found := next((one for one in alike if is_same(one, finding)), None)):
                paired[place] = found
                incidents.remove(found)
    return list(zip(findings, paired, strict=True))


def _has_the_same_verdict(incident: Incident, finding: Finding) -> bool:
    same_ranks = not incident.named.isdisjoint(finding.named) or not (incident.named or finding.named)
    return incident.diagnosis.cause == finding.cause and same_ranks


def _names_the_same(incident: Incident, finding: Finding) -> bool:
    return not incident.named.isdisjoint(finding.named) or (incident.about_silence and finding.about_silence)


def _is_refined_by(incident: Incident, finding: Finding) -> bool:
    """The same ranks are held up, and it is now clearer by what. A conviction is never handed on to another rank."""
    if incident.slow:
        return not (incident.diagnosis.culprits or incident.memory.keys().isdisjoint(finding.memory))
    return not (incident.diagnosis.culprits or incident.involved.isdisjoint(finding.involved))


def _passages(rank: Rank) -> int:
    finished = sum(member.timed for member in rank.members.values())
    return rank.operations + finished + 2 * rank.joins - rank.joining
