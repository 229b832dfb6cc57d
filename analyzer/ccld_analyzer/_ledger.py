"""The life of an attempt's diagnoses: a finding lasts a moment, and a diagnosis as long as its incident."""

import hashlib
import math
from dataclasses import dataclass, replace

from ._report import Diagnosis, NamedRank, moment
from .diagnosis._engine import assess
from .diagnosis._finding import CAUSES_OF_SILENCE, Finding
from .state._job import Job, Rank
from .state._wishes import Wishes

# Figures in the text of a diagnosis whose verdict stands are renewed this often.
_REFRESH_S = 5.0
# A slowdown must be absent for this long to be over. An analyzer that has just started needs longer to see it again.
_SLOWDOWN_OVER_S = 2.0
_RELEARN_S = 30.0
# Resolved diagnoses kept in memory for `ccld run`. The store has them all.
_MOST_RESOLVED = 256


@dataclass(eq=False)
class _Entry:
    diagnosis: Diagnosis
    may_resolve_at: float
    renewed_at: float
    opened_at: float = -math.inf
    moves: tuple[int, int] | None = None  # of the named and of the waiting ranks, when the incident was last seen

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
        return self.named | set(self.diagnosis.waiting)


class Ledger:
    def __init__(self, job: Job, launch: str) -> None:
        self._job, self._launch = job, launch
        self._entries: dict[str, _Entry] = {}
        self.should_stop = False
        self.wishes = Wishes()

    @property
    def diagnoses(self) -> list[Diagnosis]:
        return [entry.diagnosis for entry in self._entries.values()]

    def restore(self, diagnosis: Diagnosis, now: float) -> None:
        self._entries[diagnosis.id] = _Entry(diagnosis, now + _RELEARN_S * (diagnosis.slowdown is not None), now)

    def review(self, now: float, unix_s: float, *, ended: bool, deaf: bool = False) -> list[Diagnosis]:
        """Diagnoses the job, and returns the diagnoses that changed. When `deaf`, agents only seem to be silent."""
        before = {entry.diagnosis.id: entry.diagnosis for entry in self._entries.values()}
        unconfirmed = [entry for entry in self._entries.values() if entry.open]
        stragglers = frozenset(rank for entry in unconfirmed if entry.slow for rank in entry.named)
        findings, wishes = assess(self._job, now, stragglers)
        findings = [finding for finding in findings if not (deaf and finding.about_silence)]
        self.wishes = Wishes(calls=wishes.calls) if ended else wishes
        self.should_stop = any(finding.hung and finding.severity == "critical" for finding in findings)
        for finding, entry in _pair(findings, unconfirmed):
            if not self._is_aftermath(finding, entry, now):
                entry = self._record(finding, entry, now, unix_s)
                entry.moves, entry.may_resolve_at = self._moves(entry), now + _SLOWDOWN_OVER_S * entry.slow
        for entry in unconfirmed:
            if now >= entry.may_resolve_at and self._moved_on(entry, now):
                _resolve(entry, "recovered", unix_s)
        for entry in self._entries.values():
            if ended and entry.open and not wishes.calls:
                _resolve(entry, "job_ended", unix_s)
        changed = [diagnosis for diagnosis in self.diagnoses if before.get(diagnosis.id) is not diagnosis]
        for old in [key for key, entry in self._entries.items() if not entry.open][:-_MOST_RESOLVED]:
            del self._entries[old]
        return changed

    def _record(self, finding: Finding, entry: _Entry | None, now: float, unix_s: float) -> _Entry:
        new = self._describe(finding, now, unix_s)
        if entry is None and (namesake := self._entries.get(new.id)) and namesake.open:
            # Two faults can hold up one operation.
            new = self._describe(replace(finding, anchor=f"{finding.anchor}:{finding.named[:1]}"), now, unix_s)
        entry = entry or self._entries.get(new.id)
        if entry is None:
            entry = self._entries[new.id] = _Entry(new, now, now, now)
            return entry
        old = entry.diagnosis
        if old.resolution == "job_ended":
            return entry
        new = _with_stacks(new, old)
        new = new.model_copy(update={"id": old.id, "started_at": old.started_at, "detected_at": old.detected_at})
        if (new.verdict(), new.stacks()) != (old.verdict(), old.stacks()) or now - entry.renewed_at >= _REFRESH_S:
            entry.diagnosis, entry.renewed_at = new, now
        return entry

    def _is_aftermath(self, finding: Finding, entry: _Entry | None, now: float) -> bool:
        """What follows a verdict, as ranks time out and are killed or agents fall silent, does not undo it."""
        if finding.slowdown is not None or finding.cause == "gpu" or finding.cause.endswith("_mismatch"):
            return False
        for earlier in [entry] if entry else self._entries.values():
            old = earlier.diagnosis
            if earlier.slow or old.resolution == "recovered" or old.severity == "info" or old.kind == "undetermined":
                continue
            ranks = [self._job.ranks[number] for number in earlier.involved if number in self._job.ranks]
            if not any(rank.dead or rank.failed or rank.silent(now) for rank in ranks):
                continue
            if entry and old.culprits:
                return not (finding.cause == old.cause and set(finding.culprits) >= entry.named)
            if finding.cause == "exited":
                since = (self._job.ranks[number].liveness_at for number in finding.named)
                if old.cause not in ("exited", "host") and (not ranks or set(finding.named) <= earlier.involved):
                    if all(died_at > earlier.opened_at for died_at in since):
                        return True
                elif not entry and set(finding.named) <= earlier.involved:
                    return True
            elif (
                not (entry or finding.culprits or finding.kind == "inconsistent")
                and finding.involved & earlier.involved
            ):
                return True
        return False

    def _moves(self, entry: _Entry) -> tuple[int, int]:
        """Totals that grow when the ranks that were at fault call again, and when those that waited get through."""
        everybody = self._job.ranks.keys()
        named, waiting = (
            [self._job.ranks[number] for number in numbers if number in everybody]
            for numbers in (entry.named or entry.involved or everybody, entry.diagnosis.waiting or everybody)
        )
        return (
            sum(rank.operations + rank.joins + _finished(rank) * (not entry.diagnosis.culprits) for rank in named),
            sum(rank.operations + 2 * rank.joins - rank.joining + _finished(rank) for rank in waiting),
        )

    def _moved_on(self, entry: _Entry, now: float) -> bool:
        ranks = [self._job.ranks.get(number) for number in entry.involved or self._job.ranks]
        if entry.about_silence and any(rank.silent(now) and not rank.gone for rank in self._job.ranks.values()):
            return False
        if entry.moves is None:  # the analyzer has restarted, and is still hearing from the ranks
            entry.moves = self._moves(entry) if ranks and None not in ranks else None
            return False
        if entry.about_silence and not entry.involved:
            return True
        cause = entry.diagnosis.cause
        broken = cause == "exited" or cause.endswith("_mismatch") or any(rank and rank.failed for rank in ranks)
        return not broken and all(
            moves > earlier for moves, earlier in zip(self._moves(entry), entry.moves, strict=True)
        )

    def _describe(self, finding: Finding, now: float, unix_s: float) -> Diagnosis:
        origin = repr((self._job.key, self._job.attempt, self._launch, finding.anchor))
        return Diagnosis(
            id=hashlib.blake2b(origin.encode(), digest_size=8).hexdigest(),
            job=self._job.key,
            attempt=self._job.attempt,
            kind=finding.kind,
            cause=finding.cause,
            severity=finding.severity,
            remedy=finding.remedy,
            state="open",
            resolution=None,
            started_at=moment(max(unix_s - (now - finding.since), 0)),
            detected_at=moment(unix_s),
            updated_at=moment(unix_s),
            resolved_at=None,
            culprits=[self._name(rank, finding) for rank in finding.culprits],
            suspects=[self._name(rank, finding) for rank in finding.suspects],
            waiting=list(finding.waiting),
            communicator=finding.communicator,
            slowdown=finding.slowdown,
            summary=finding.summary,
            evidence=list(finding.evidence),
            path=list(finding.path),
            action=finding.action,
        )

    def _name(self, number: int, finding: Finding) -> NamedRank:
        rank = self._job.ranks.get(number) or self._job.latecomers.get(number) or Rank(number)
        uuid, index, pci = rank.gpu or (None, None, None)
        stack = list(rank.examination.stack) if rank.examination and finding.slowdown is None else None
        nic, host, pid = finding.nics.get(number), rank.host, rank.pid
        return NamedRank(
            rank=number, host=host, pid=pid, gpu=uuid, gpu_index=index, pci=pci, nic=nic, stack=stack or None
        )


def _pair(findings: list[Finding], entries: list[_Entry]) -> list[tuple[Finding, _Entry | None]]:
    """Each finding with the open diagnosis that it goes on with. Those are taken out of `entries`."""
    paired: list[_Entry | None] = [None] * len(findings)
    for is_same in (_has_the_same_verdict, _names_the_same, _refines):
        for place, finding in enumerate(findings):
            alike = (entry for entry in entries if entry.slow == (finding.slowdown is not None))
            if paired[place] is None and (found := next((one for one in alike if is_same(one, finding)), None)):
                paired[place] = found
                entries.remove(found)
    return list(zip(findings, paired, strict=True))


def _has_the_same_verdict(entry: _Entry, finding: Finding) -> bool:
    same_ranks = not entry.named.isdisjoint(finding.named) or not (entry.named or finding.named)
    return entry.diagnosis.cause == finding.cause and same_ranks


def _names_the_same(entry: _Entry, finding: Finding) -> bool:
    return not entry.named.isdisjoint(finding.named) or (entry.about_silence and finding.about_silence)


def _refines(entry: _Entry, finding: Finding) -> bool:
    """The same ranks are held up, and it is now clearer by what. A conviction is never handed on to another rank."""
    return not entry.slow and not entry.diagnosis.culprits and not entry.involved.isdisjoint(finding.involved)


def _finished(rank: Rank) -> int:
    return sum(member.timed for member in rank.members.values())


def _with_stacks(new: Diagnosis, old: Diagnosis) -> Diagnosis:
    """A stack that was taken stays, though the rank has since died or the analyzer has restarted."""
    stacks = {named.rank: named.stack for named in old.culprits + old.suspects if named.stack}
    sides = {
        side: [
            named.model_copy(update={"stack": named.stack or stacks.get(named.rank)}) for named in getattr(new, side)
        ]
        for side in ("culprits", "suspects")
    }
    return new.model_copy(update=sides) if stacks else new


def _resolve(entry: _Entry, resolution: str, unix_s: float) -> None:
    at = moment(unix_s)
    entry.diagnosis = entry.diagnosis.model_copy(
        update={"state": "resolved", "resolution": resolution, "resolved_at": at, "updated_at": at}
    )
