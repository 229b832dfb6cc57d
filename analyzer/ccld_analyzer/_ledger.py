"""The life of an attempt's diagnoses: a finding lasts a moment, and a diagnosis as long as its incident."""

import hashlib
from dataclasses import replace

from ._incident import Incident, pair
from ._report import Diagnosis, NamedRank, moment
from .diagnosis._engine import assess
from .diagnosis._finding import Finding
from .state._job import Job, Rank
from .state._wishes import Wishes

# Figures in the text of a diagnosis whose verdict stands are renewed this often.
_REFRESH_S = 5.0
# A slowdown must be absent for this long to be over. An analyzer that has just started needs longer to see it again.
_SLOWDOWN_OVER_S = 2.0
_RELEARN_S = 30.0
# One that could not be seen for a while needs this long to show again, as does one that only a long window shows.
_RESUME_S = 16.0
# Resolved diagnoses kept in memory for `ccld run`. The store has them all.
_MOST_RESOLVED = 256


class Ledger:
    def __init__(self, job: Job, launch: str) -> None:
        self._job, self._launch = job, launch
        self._incidents: dict[str, Incident] = {}
        self.should_stop = False
        self.wishes = Wishes()

    @property
    def diagnoses(self) -> list[Diagnosis]:
        return [incident.diagnosis for incident in self._incidents.values()]

    def restore(self, diagnosis: Diagnosis, now: float) -> None:
        self._incidents[diagnosis.id] = Incident(
            self._job, diagnosis, now + _RELEARN_S * (diagnosis.slowdown is not None), now
        )

    def review(self, now: float, unix_s: float, *, ended: bool, deaf: bool = False) -> list[Diagnosis]:
        """Diagnoses the job, and returns the diagnoses that changed. When `deaf`, agents only seem to be silent."""
        before = {incident.diagnosis.id: incident.diagnosis for incident in self._incidents.values()}
        unconfirmed = [incident for incident in self._incidents.values() if incident.open]
        memory = {key: value for incident in unconfirmed for key, value in incident.memory.items()}
        findings, wishes, between_steps = assess(self._job, now, memory)
        findings = [finding for finding in findings if not (deaf and finding.about_silence)]
        self.wishes = Wishes(calls=wishes.calls) if ended else wishes
        self.should_stop = any(finding.hung and finding.severity == "critical" for finding in findings)
        for finding, incident in pair(findings, unconfirmed):
            earlier = [incident] if incident else self._incidents.values()
            if not any(one.accounts_for(finding, now, paired=one is incident) for one in earlier):
                incident = self._record(finding, incident, now, unix_s)
                incident.may_resolve_at = now + (_SLOWDOWN_OVER_S if finding.culprits else _RESUME_S) * incident.slow
                incident.memory = finding.memory
                incident.confirm()
        # Uneven work is not looked for beside a fault that slows the job, so nothing says that it has ended.
        masked = any(finding.slowdown is not None and finding.severity != "info" for finding in findings)
        for incident in unconfirmed:
            if incident.slow and (between_steps or (masked and incident.diagnosis.severity == "info")):
                incident.may_resolve_at = max(incident.may_resolve_at, now + _RESUME_S)
            elif now >= incident.may_resolve_at and incident.is_over(now):
                _resolve(incident, "recovered", unix_s)
        for incident in self._incidents.values():
            if ended and incident.open and not wishes.calls:
                _resolve(incident, "job_ended", unix_s)
        changed = [diagnosis for diagnosis in self.diagnoses if before.get(diagnosis.id) is not diagnosis]
        for old in [key for key, incident in self._incidents.items() if not incident.open][:-_MOST_RESOLVED]:
            del self._incidents[old]
        return changed

    def _record(self, finding: Finding, incident: Incident | None, now: float, unix_s: float) -> Incident:
        new = self._describe(finding, now, unix_s)
        if incident is None and (namesake := self._incidents.get(new.id)) and namesake.open:
            # Two faults can hold up one operation.
            new = self._describe(replace(finding, anchor=f"{finding.anchor}:{finding.named[:1]}"), now, unix_s)
        incident = incident or self._incidents.get(new.id)
        if incident is None:
            incident = self._incidents[new.id] = Incident(self._job, new, now, now, now)
            return incident
        old = incident.diagnosis
        if old.resolution == "job_ended":
            return incident
        new = _with_stacks(new, old)
        new = new.model_copy(update={"id": old.id, "started_at": old.started_at, "detected_at": old.detected_at})
        if (new.verdict(), new.stacks()) != (old.verdict(), old.stacks()) or now - incident.renewed_at >= _REFRESH_S:
            incident.diagnosis, incident.renewed_at = new, now
        return incident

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


def _resolve(incident: Incident, resolution: str, unix_s: float) -> None:
    at = moment(unix_s)
    incident.diagnosis = incident.diagnosis.model_copy(
        update={"state": "resolved", "resolution": resolution, "resolved_at": at, "updated_at": at}
    )
