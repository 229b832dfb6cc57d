"""The life of an attempt's diagnoses: a finding lasts a moment, and a diagnosis as long as its incident."""

import hashlib
from dataclasses import dataclass

from ._report import Diagnosis, NamedRank, moment
from .diagnosis._engine import diagnose
from .diagnosis._finding import Finding
from .state._job import Job

# Figures in the text of a diagnosis whose verdict stands are renewed this often.
_REFRESH_S = 5.0
# A slowdown must be absent for this long to be over. An analyzer that has just started needs longer to see it again.
_SLOWDOWN_OVER_S = 2.0
_RELEARN_S = 30.0
# Resolved diagnoses kept in memory for `ccld run`. The store has them all.
_MOST_RESOLVED = 256


@dataclass
class _Entry:
    diagnosis: Diagnosis
    may_resolve_at: float
    renewed_at: float
    operations: int | None = None  # of the ranks involved, when the incident was last seen

    @property
    def open(self) -> bool:
        return self.diagnosis.state == "open"

    @property
    def slow(self) -> bool:
        return self.diagnosis.slowdown is not None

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

    @property
    def diagnoses(self) -> list[Diagnosis]:
        return [entry.diagnosis for entry in self._entries.values()]

    def restore(self, diagnosis: Diagnosis, now: float) -> None:
        self._entries[diagnosis.id] = _Entry(diagnosis, now + _RELEARN_S * (diagnosis.slowdown is not None), now)

    def review(self, now: float, unix_s: float, *, ended: bool) -> list[Diagnosis]:
        """Diagnoses the job, and returns the diagnoses that changed."""
        before = {entry.diagnosis.id: entry.diagnosis for entry in self._entries.values()}
        unconfirmed = [entry for entry in self._entries.values() if entry.open]
        stragglers = frozenset(rank for entry in unconfirmed if entry.slow for rank in entry.named)
        findings = diagnose(self._job, now, stragglers)
        self.should_stop = any(finding.hung and finding.severity == "critical" for finding in findings)
        for finding in findings:
            entry = self._record(finding, unconfirmed, now, unix_s)
            entry.operations = self._operations(entry)
            entry.may_resolve_at = now + _SLOWDOWN_OVER_S * entry.slow
        for entry in unconfirmed:
            if now >= entry.may_resolve_at and self._moved_on(entry):
                _resolve(entry, "recovered", unix_s)
        for entry in self._entries.values():
            if ended and entry.open:
                _resolve(entry, "job_ended", unix_s)
        changed = [diagnosis for diagnosis in self.diagnoses if before.get(diagnosis.id) is not diagnosis]
        for old in [key for key, entry in self._entries.items() if not entry.open][:-_MOST_RESOLVED]:
            del self._entries[old]
        return changed

    def _record(self, finding: Finding, unconfirmed: list[_Entry], now: float, unix_s: float) -> _Entry:
        new = self._describe(finding, now, unix_s)
        entry = next((entry for entry in unconfirmed if _same_incident(entry, finding)), self._entries.get(new.id))
        if entry is None:
            entry = self._entries[new.id] = _Entry(new, now, now)
            return entry
        if entry in unconfirmed:
            unconfirmed.remove(entry)
        old = entry.diagnosis
        if old.resolution == "job_ended" or self._muddies(old, finding):
            return entry
        new = new.model_copy(update={"id": old.id, "started_at": old.started_at, "detected_at": old.detected_at})
        if new.verdict() != old.verdict() or now - entry.renewed_at >= _REFRESH_S:
            entry.diagnosis, entry.renewed_at = new, now
        return entry

    def _muddies(self, old: Diagnosis, finding: Finding) -> bool:
        """What comes after a conviction, as ranks time out and are killed or agents fall silent, does not undo it."""
        if old.state != "open" or not old.culprits or finding.kind == "inconsistent":
            return False
        dying = any(self._job.ranks[rank].dead for rank in finding.involved)
        return finding.kind == "undetermined" or (dying and old.cause != "exited") or old.kind == "inconsistent"

    def _operations(self, entry: _Entry) -> int | None:
        ranks = [self._job.ranks.get(rank) for rank in entry.involved]
        return None if None in ranks else sum(rank.operations for rank in ranks if rank)

    def _moved_on(self, entry: _Entry) -> bool:
        operations = self._operations(entry)
        if entry.operations is None or operations is None:
            entry.operations = operations
            return False
        ranks = [self._job.ranks[rank] for rank in entry.involved]
        broken = entry.diagnosis.cause == "exited" or any(rank.failed for rank in ranks)
        return operations > entry.operations and not broken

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
            culprits=[self._name(rank) for rank in finding.culprits],
            suspects=[self._name(rank) for rank in finding.suspects],
            waiting=list(finding.waiting),
            communicator=finding.communicator,
            slowdown=finding.slowdown,
            summary=finding.summary,
            evidence=list(finding.evidence),
            path=list(finding.path),
            action=finding.action,
        )

    def _name(self, number: int) -> NamedRank:
        rank = self._job.ranks[number]
        uuid, index, pci = rank.gpu or (None, None, None)
        return NamedRank(rank=number, host=rank.host, pid=rank.pid, gpu=uuid, gpu_index=index, pci=pci)


def _same_incident(entry: _Entry, finding: Finding) -> bool:
    if entry.slow != (finding.slowdown is not None):
        return False
    if entry.slow:
        return not entry.named.isdisjoint(finding.culprits + finding.suspects)
    return not entry.involved.isdisjoint(finding.involved)


def _resolve(entry: _Entry, resolution: str, unix_s: float) -> None:
    at = moment(unix_s)
    entry.diagnosis = entry.diagnosis.model_copy(
        update={"state": "resolved", "resolution": resolution, "resolved_at": at, "updated_at": at}
    )
