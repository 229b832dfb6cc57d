"""The life of an attempt's diagnoses: a finding lasts a moment, and a diagnosis as long as its incident."""

import hashlib
import math
from collections.abc import Container, Mapping
from dataclasses import replace

from ..diagnosis.engine import assess
from ..diagnosis.finding import Finding
from ..diagnosis.hang.silence import find_unheard
from ..schema.report import Diagnosis, JobSummary, moment
from ..schema.resolutions import resolve
from ..schema.verdicts import Severity, Verdict
from ..state.job import Job
from ..state.pause import is_paused
from ..state.requests import Requests
from .descriptions import continued, describe, traced
from .incident import Incident, pair
from .saved_stall_limit import Rhythm
from .witnesses import Witnesses, apply_drain_rule

# Figures in the text of a diagnosis whose verdict stands are renewed this often.
_REFRESH_S = 5.0
# A slowdown must be absent for this long to be over. An analyzer that has just started needs longer to see it again.
_SLOWDOWN_OVER_S = 2.0
_RELEARN_S = 30.0
# One that could not be seen for a while needs this long to show again, as does one that only a long window shows.
_RESUME_S = 16.0
_LONGEST_LAG_S = 10.0
# Resolved diagnoses kept in memory for `ccld run`. The store has them all.
_MOST_RESOLVED = 256


class Ledger:
    def __init__(self, job: Job, launch: str, processes: Mapping[int, int] | None = None) -> None:
        """`processes` are the attempt's, by rank, as they become known."""
        self._job, self._launch, self._processes = job, launch, {} if processes is None else processes
        self._incidents: dict[str, Incident] = {}
        self.should_stop = self._ended = False
        self._stopped_for: list[Incident] = []  # the critical incidents when `should_stop` was last true
        self.rhythm = Rhythm()
        self.requests = Requests()

    @property
    def diagnoses(self) -> list[Diagnosis]:
        return [incident.diagnosis for incident in self._incidents.values()]

    @property
    def costs_s(self) -> dict[str, float]:
        """Of the slowdowns that this analyzer has found, and of the hangs that a pause fell into, by id."""
        return {
            key: max(one.lasted_until_s - one.diagnosis.started_at.timestamp() - one.paused_s, 0)
            for key, one in self._incidents.items()
            if one.paused_s and not one.slow
        } | {key: one.cost_s for key, one in self._incidents.items() if one.cost_s is not None}

    @property
    def stop_stands(self) -> bool:
        """Tell whether a stop that was given still holds. Ranks that one node has killed do not end it for the rest."""
        return self.should_stop or any(one.diagnosis.resolution != "recovered" for one in self._stopped_for)

    def adopt(self, stored: list[Diagnosis], unshown: Container[str], now: float, saved: JobSummary | None) -> None:
        """Takes in the attempt's stored diagnoses. One that was found again meanwhile goes on under its stored id.

        `saved` is the attempt as it was stored with them.
        """
        own = {key: incident for key, incident in self._incidents.items() if key not in unshown}
        namesakes = {old.id: own.pop(old.id) for old in stored if old.id in own}
        self._incidents = {}
        for old in stored:
            twin = next((key for key, incident in own.items() if incident.goes_on_from(old)), None)
            if incident := namesakes.get(old.id) or (own.pop(twin) if twin else None):
                incident.diagnosis = continued(incident.diagnosis, old)
            relearned_at = now + _RELEARN_S * (old.slowdown is not None)
            lasted_until_s = ((saved and saved.last_heard_at) or old.updated_at).timestamp()
            self._incidents[old.id] = incident or Incident(
                self._job,
                old,
                relearned_at,
                now,
                lasted_until_s,
                stored_operations=saved.operations if saved else math.inf,
            )
        self._incidents |= own
        for incident in self._incidents.values():
            incident.diagnosis = incident.diagnosis.model_copy(update={"attempt": self._job.attempt})

    def shift(self, step_s: float) -> None:
        """Move all of its Unix times by so much."""
        for incident in self._incidents.values():
            incident.shift(step_s)

    def outranked_by(self, stored: list[Diagnosis]) -> set[str]:
        """The ids under which the stored diagnosis is to be kept, and not the one that was found without it."""
        return {old.id for old in stored if (own := self._incidents.get(old.id)) and own.knows_less_than(old)}

    def close(self, remains: Job, unix_s: float) -> list[Diagnosis]:
        """Lets go of the job for what `remains` of it, and returns the diagnoses that were still open."""
        self._job, self.requests = remains, Requests()
        unresolved = [incident for incident in self._incidents.values() if incident.open]
        for incident in self._incidents.values():
            incident.job, incident.memory = remains, {}
        for incident in unresolved:
            _resolve(incident, "job_ended", unix_s)
        return [incident.diagnosis for incident in unresolved]

    def review(
        self,
        now: float,
        unix_s: float,
        *,
        ended: bool,
        deaf: bool = False,
        shedding: bool = False,
        heard_s: float = math.inf,
        witnesses: Witnesses | None = None,
    ) -> list[Diagnosis]:
        """Diagnoses the job, and returns the diagnoses that changed.

        When `deaf`, agents only seem to be silent. When `shedding`, they send nothing that would show a slowdown.
        `heard_s` is when a rank was last known to be alive, in Unix seconds. No fault is counted beyond it.
        With `witnesses`, a drain is advised only on evidence that no single user can forge.
        """
        before = {incident.diagnosis.id: incident.diagnosis for incident in self._incidents.values()}
        unconfirmed = [incident for incident in self._incidents.values() if incident.open]
        heard_s = min(heard_s, unix_s)
        for one in unconfirmed:
            known_s = one.lasted_until_s
            one.note_time(heard_s, unix_s, found=False)
            one.paused_s += (one.lasted_until_s - known_s) * is_paused(self._job.rank_table, now)
        memory = {key: value for incident in unconfirmed for key, value in incident.memory.items()}
        findings, requests, untimed = assess(self._job, now, memory, timed=not (shedding or (ended and self._ended)))
        if not (ended or any(finding.about_silence for finding in findings)):
            findings += find_unheard(self._job, self._unaccounted_for(unconfirmed), now)
        self._ended = ended  # dead ranks may be reported again, and their last slowdown is no new one
        findings = [finding for finding in findings if not (deaf and _may_come_of_lag(finding, now, ended=ended))]
        if witnesses is not None:
            findings = [apply_drain_rule(finding, self._job, witnesses) for finding in findings]
        self.requests = Requests(calls=requests.calls) if ended else requests
        pairs = [self._bridge(*paired, now, unix_s) for paired in pair(findings, unconfirmed)]
        self.should_stop = any(finding.hung and finding.severity == Severity.CRITICAL for finding, _ in pairs)
        self.rhythm.measure(self._job, now)
        for finding, incident in pairs:
            if incident is None and self.rhythm.excuses(finding, now):
                continue
            earlier = [incident] if incident else self._incidents.values()
            if not any(one.accounts_for(finding, now, paired=one is incident) for one in earlier):
                incident = self._record(finding, incident, now, unix_s, heard_s)
                incident.note_time(heard_s, unix_s, found=True)
                incident.may_resolve_at = now + (_SLOWDOWN_OVER_S if finding.culprits else _RESUME_S) * incident.slow
                incident.memory = finding.memory
                incident.confirm()
                if finding.slowdown is not None and incident.open:
                    incident.charge(finding.slowdown, heard_s)
        # Uneven work is not looked for beside a fault that slows the job, so nothing says that it has ended.
        masked = any(finding.slowdown is not None and finding.severity != Severity.INFO for finding in findings)
        for incident in unconfirmed:
            if incident.slow and (untimed or (masked and incident.diagnosis.severity == Severity.INFO)):
                incident.may_resolve_at = max(incident.may_resolve_at, now + _RESUME_S)
            elif incident.about_silence and len(self._job.ranks) < len(self._processes):
                continue  # ranks that an earlier analyzer heard are still silent
            elif now >= incident.may_resolve_at and incident.is_over(now):
                _resolve(incident, "recovered", unix_s)
        for incident in self._incidents.values():
            if ended and incident.open and not requests.calls:
                incident.lasted_until_s = min(incident.lasted_until_s, heard_s)
                _resolve(incident, "job_ended", unix_s)
        self._note_reasons_to_stop(now)
        changed = [diagnosis for diagnosis in self.diagnoses if before.get(diagnosis.id) is not diagnosis]
        for old in [key for key, incident in self._incidents.items() if not incident.open][:-_MOST_RESOLVED]:
            del self._incidents[old]
        return changed

    def _bridge(
        self, finding: Finding, incident: Incident | None, now: float, unix_s: float
    ) -> tuple[Finding, Incident | None]:
        """Join a hang to its incident across a restart or an outage, after which less is known of it than before."""
        if incident is None or not finding.hung:
            return finding, incident
        old, began_s = incident.diagnosis, unix_s - (now - finding.since)
        if self._id_of(finding) == old.id or began_s <= old.detected_at.timestamp():  # the same wait
            if (old.cause, old.severity, finding.severity) == (finding.cause, Severity.CRITICAL, Severity.WARNING):
                finding = replace(finding, severity=Severity.CRITICAL)
        elif incident.ended_unseen_before(finding.verdict, began_s):
            incident.lasted_until_s = min(incident.lasted_until_s, began_s)
            _resolve(incident, "recovered", unix_s)
            return finding, None
        return finding, incident

    def _note_reasons_to_stop(self, now: float) -> None:
        ranks = self._job.rank_table
        if self.should_stop:
            critical = (one for one in self._incidents.values() if one.diagnosis.severity == Severity.CRITICAL)
            self._stopped_for = [one for one in critical if not one.slow and one.diagnosis.resolution != "recovered"]
        elif not (ranks.gone | ranks.failed | ranks.silent(now)).any():  # all ranks are heard, and show no such hang
            self._stopped_for = []

    def _unaccounted_for(self, unresolved: list[Incident]) -> set[int]:
        """Ranks that only an earlier analyzer has heard, and that no open diagnosis speaks for."""
        if len(self._job.ranks) >= len(self._processes):
            return set()
        # A stored diagnosis of silence knows the hosts, and one death is followed by others that it does not list.
        if any((one.about_silence and one.recalled) or one.diagnosis.verdict is Verdict.EXITED for one in unresolved):
            return set()
        hangs = (
            one for one in unresolved if not (one.slow or one.about_silence or one.diagnosis.severity == Severity.INFO)
        )
        return (self._processes.keys() - self._job.ranks.keys()).difference(*(one.involved for one in hangs))

    def _record(
        self, finding: Finding, incident: Incident | None, now: float, unix_s: float, heard_s: float
    ) -> Incident:
        new = describe(self._id_of(finding), self._job, finding, now, unix_s)
        if incident is None and (namesake := self._incidents.get(new.id)) and namesake.open:
            # Two faults can hold up one operation.
            own_id = self._id_of(replace(finding, anchor=f"{finding.anchor}:{finding.named[:1]}"))
            new = new.model_copy(update={"id": own_id})
        incident = incident or self._incidents.get(new.id)
        if incident is None:
            if self._job.rank_table.dead.all():  # its rings may have been delivered long after
                new = new.model_copy(
                    update={at: min(getattr(new, at), moment(heard_s)) for at in ("started_at", "detected_at")}
                )
            incident = self._incidents[new.id] = Incident(self._job, traced(new, finding, []), now, now, heard_s, now)
            return incident
        old = incident.diagnosis
        if old.resolution == "job_ended":
            return incident
        new = continued(new, old)
        changed = (new.headline(), new.remedy, new.stacks()) != (old.headline(), old.remedy, old.stacks())
        if changed or now - incident.renewed_at >= _REFRESH_S:
            incident.diagnosis, incident.renewed_at = traced(new, finding, old.waits), now
        return incident

    def _id_of(self, finding: Finding) -> str:
        # Not the attempt's number, which only the database knows.
        first = self._processes.get(0) or self._processes.get(min(self._processes, default=0), self._job.attempt)
        origin = repr((self._job.key, first, self._launch, finding.anchor))
        return hashlib.blake2b(origin.encode(), digest_size=8).hexdigest()


def _may_come_of_lag(finding: Finding, now: float, *, ended: bool) -> bool:
    """A batch that is still waiting may tell of an earlier death."""
    return finding.about_silence or (
        finding.verdict is Verdict.EXITED and not ended and now - finding.since < _LONGEST_LAG_S
    )


def _resolve(incident: Incident, resolution: str, unix_s: float) -> None:
    incident.diagnosis = resolve(incident.diagnosis, resolution, incident.lasted_until_s, unix_s)
