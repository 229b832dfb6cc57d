"""Opens, updates and resolves one attempt's diagnoses.

The rules return findings, which describe one moment. A diagnosis lasts as long as the fault, and keeps its id.
"""

import hashlib
import math
from collections.abc import Container, Mapping
from dataclasses import replace

from ..diagnosis.engine import assess
from ..diagnosis.finding import Finding
from ..diagnosis.hang.silence import find_unreported_ranks
from ..diagnosis.slow.grounds import NAMED_BEFORE
from ..schema.report import Diagnosis, JobSummary, moment
from ..schema.resolutions import resolve
from ..schema.verdicts import Severity, Verdict
from ..state.job import Job
from ..state.pause import is_paused
from ..state.requests import Requests
from .descriptions import continued, describe, with_waits
from .incident import Incident, pair
from .pause_learning import as_pause, first_of, follow_pauses, recall_pauses
from .saved_stall_limit import SavedStallLimit
from .witnesses import Witnesses, apply_drain_rule

# How often the figures in a diagnosis's text are refreshed while its facts stay the same.
_REFRESH_S = 5.0
# A slowdown is resolved once it has been absent for this long.
_SLOWDOWN_OVER_S = 2.0
# A restarted analyzer needs this long to find a slowdown again.
_RELEARN_S = 30.0
# A slowdown needs this long to show again after a gap in the timings, or if only a long window shows it.
_RESUME_S = 16.0
# When the analyzer lags, a death is reported only once it is this old.
_MAX_LAG_S = 10.0
# Resolved diagnoses kept in memory for `ccld run`. The store has them all.
MAX_RESOLVED = 256


class Ledger:
    def __init__(self, job: Job, launch: str, processes: Mapping[int, int] | None = None) -> None:
        """Start with no diagnoses. `processes` maps ranks to process ids, and the caller adds to it as ranks report."""
        self._job, self._launch, self._processes = job, launch, {} if processes is None else processes
        self._incidents: dict[str, Incident] = {}
        self.should_stop = self._ended = False
        self._stopped_for: list[Incident] = []  # the critical incidents when `should_stop` was last true
        self.stall_limit = SavedStallLimit()
        self.requests = Requests()

    @property
    def diagnoses(self) -> list[Diagnosis]:
        return [incident.diagnosis for incident in self._incidents.values()]

    @property
    def costs_s(self) -> dict[str, float]:
        """Map diagnosis ids to the seconds lost per rank, for slowdowns and for hangs that a pause interrupted."""
        return {
            key: max(one.lasted_until_s - one.diagnosis.started_at.timestamp() - one.paused_s, 0)
            for key, one in self._incidents.items()
            if one.paused_s and not one.slow
        } | {key: one.cost_s for key, one in self._incidents.items() if one.cost_s is not None}

    @property
    def stop_stands(self) -> bool:
        """Return whether the hang that the job must be stopped for is unrecovered, even if some ranks were killed."""
        return self.should_stop or any(one.diagnosis.resolution != "recovered" for one in self._stopped_for)

    def restore(self, stored: list[Diagnosis], dropped: Container[str], now: float, saved: JobSummary | None) -> None:
        """Load the attempt's stored diagnoses. A fault that was found again in the meantime keeps its stored id.

        The diagnoses whose ids are in `dropped` are discarded first. `saved` is the attempt's stored summary.
        """
        own = {key: incident for key, incident in self._incidents.items() if key not in dropped}
        same_ids = {old.id: own.pop(old.id) for old in stored if old.id in own}
        self._incidents = {}
        for old in stored:
            twin = next((key for key, incident in own.items() if incident.continues(old)), None)
            if incident := same_ids.get(old.id) or (own.pop(twin) if twin else None):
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
        recall_pauses(self._job, stored)
        for incident in self._incidents.values():
            incident.diagnosis = incident.diagnosis.model_copy(update={"attempt": self._job.attempt})

    def shift(self, step_s: float) -> None:
        """Add `step_s` to the Unix times of all diagnoses, after a step of the wall clock."""
        for incident in self._incidents.values():
            incident.shift(step_s)

    def outranked_by(self, stored: list[Diagnosis]) -> set[str]:
        """Return the ids of diagnoses whose `stored` version says more than the one found since the restart."""
        return {old.id for old in stored if (own := self._incidents.get(old.id)) and own.knows_less_than(old)}

    def close(self, remains: Job, unix_s: float) -> list[Diagnosis]:
        """Resolve and return an ended job's open diagnoses. Swap its state for the empty `remains`, to free memory."""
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
        lagging: bool = False,
        shedding: bool = False,
        alive_s: float = math.inf,
        witnesses: Witnesses | None = None,
    ) -> list[Diagnosis]:
        """Run the rules on the job, and return the diagnoses that changed.

        When `lagging`, the analyzer is behind with its batches, so agents may only seem to be silent.
        When `shedding`, agents send nothing that would show a slowdown.
        `alive_s` is when a rank was last known to be alive, in Unix seconds. No fault lasts beyond that time.
        With `witnesses`, a drain is advised only on evidence that no single user can forge.
        """
        before = {incident.diagnosis.id: incident.diagnosis for incident in self._incidents.values()}
        unconfirmed = [incident for incident in self._incidents.values() if incident.open]
        alive_s = min(alive_s, unix_s)
        for one in unconfirmed:
            known_s = one.lasted_until_s
            one.note_time(alive_s, unix_s, found=False)
            one.paused_s += (one.lasted_until_s - known_s) * is_paused(self._job.rank_table, now)
        memory = {key: value for incident in unconfirmed for key, value in incident.memory.items()}
        stored = (one.diagnosis for one in unconfirmed if one.slow and not one.memory)
        memory[NAMED_BEFORE] = {named.rank for one in stored if one.cause == "straggler" for named in one.culprits}
        findings, requests, untimed = assess(self._job, now, memory, timed=not (shedding or (ended and self._ended)))
        if not (ended or any(finding.about_silence for finding in findings)):
            findings += find_unreported_ranks(self._job, self._unaccounted_for(unconfirmed), now)
        self._ended = ended  # if dead ranks are reported again, their last slowdown must not open again
        findings = [
            finding for finding in findings if not (lagging and _may_be_caused_by_lag(finding, now, ended=ended))
        ]
        if witnesses is not None:
            findings = [apply_drain_rule(finding, self._job, witnesses) for finding in findings]
        self.requests = Requests(calls=requests.calls) if ended else requests
        pairs = [self._bridge(*paired, now, unix_s) for paired in pair(findings, unconfirmed)]
        self.should_stop = any(finding.hung and finding.severity == Severity.CRITICAL for finding, _ in pairs)
        self.stall_limit.measure(self._job, now)
        for finding, incident in pairs:
            if incident is None and self.stall_limit.excuses(finding, now):
                continue
            earlier = [incident] if incident else self._incidents.values()
            if not any(one.explains(finding, now, paired=one is incident) for one in earlier):
                incident = self._record(finding, incident, now, unix_s, alive_s)
                incident.note_time(alive_s, unix_s, found=True)
                incident.may_resolve_at = now + (_SLOWDOWN_OVER_S if finding.culprits else _RESUME_S) * incident.slow
                incident.memory = finding.memory
                incident.confirm()
                if finding.slowdown is not None and incident.open:
                    incident.add_cost(finding.slowdown * (finding.severity != Severity.INFO), alive_s)
        # While a fault slows the job, the rules skip uneven work. So its absence does not show that it has ended.
        masked = any(finding.slowdown is not None and finding.severity != Severity.INFO for finding in findings)
        for incident in unconfirmed:
            if incident.slow and (untimed or (masked and incident.diagnosis.severity == Severity.INFO)):
                incident.may_resolve_at = max(incident.may_resolve_at, now + _RESUME_S)
            elif incident.about_silence and len(self._job.ranks) < len(self._processes):
                continue  # ranks that reported to an earlier analyzer are still silent
            elif now >= incident.may_resolve_at and incident.is_over(now):
                _resolve(incident, "recovered", unix_s)
        for incident in self._incidents.values():
            if ended and incident.open and not requests.calls:
                incident.lasted_until_s = min(incident.lasted_until_s, alive_s)
                _resolve(incident, "job_ended", unix_s)
        for known in follow_pauses(self._job, requests.awaited, now):
            if first := first_of(known, self.diagnoses):
                self._incidents[first.id].diagnosis = as_pause(first, unix_s)
        self._note_reasons_to_stop(now)
        changed = [diagnosis for diagnosis in self.diagnoses if before.get(diagnosis.id) is not diagnosis]
        for old in [key for key, incident in self._incidents.items() if not incident.open][:-MAX_RESOLVED]:
            del self._incidents[old]
        return changed

    def _bridge(
        self, finding: Finding, incident: Incident | None, now: float, unix_s: float
    ) -> tuple[Finding, Incident | None]:
        """Decide whether a hang continues its incident after a restart or a gap in telemetry. If not, unpair them.

        The same wait stays critical, though it is now timed from zero. A new wait resolves the old incident.
        """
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
        elif not (ranks.gone | ranks.failed | ranks.silent(now)).any():  # all ranks report, and none hangs
            self._stopped_for = []

    def _unaccounted_for(self, unresolved: list[Incident]) -> set[int]:
        """Return the ranks that have not reported since the analyzer restarted, and are in no open diagnosis."""
        if len(self._job.ranks) >= len(self._processes):
            return set()
        # A stored diagnosis of silence already names the hosts. And after one rank dies, others die unlisted.
        if any((one.about_silence and one.restored) or one.diagnosis.verdict is Verdict.EXITED for one in unresolved):
            return set()
        hangs = (
            one for one in unresolved if not (one.slow or one.about_silence or one.diagnosis.severity == Severity.INFO)
        )
        return (self._processes.keys() - self._job.ranks.keys()).difference(*(one.involved for one in hangs))

    def _record(
        self, finding: Finding, incident: Incident | None, now: float, unix_s: float, alive_s: float
    ) -> Incident:
        new = describe(self._id_of(finding), self._job, finding, now, unix_s)
        if incident is None and (same_id := self._incidents.get(new.id)) and same_id.open:
            # Two faults can block the same operation, and each needs its own id.
            own_id = self._id_of(replace(finding, anchor=f"{finding.anchor}:{finding.named[:1]}"))
            new = new.model_copy(update={"id": own_id})
        incident = incident or self._incidents.get(new.id)
        if incident is None:
            if self._job.rank_table.dead.all():  # the rings may have been read long after the job ended
                new = new.model_copy(
                    update={at: min(getattr(new, at), moment(alive_s)) for at in ("started_at", "detected_at")}
                )
            incident = self._incidents[new.id] = Incident(
                self._job, with_waits(new, finding, []), now, now, alive_s, now
            )
            return incident
        old = incident.diagnosis
        if old.resolution == "job_ended":
            return incident
        new = continued(new, old)
        if new.facts() != old.facts() or now - incident.renewed_at >= _REFRESH_S:
            incident.diagnosis, incident.renewed_at = with_waits(new, finding, old.waits), now
        return incident

    def _id_of(self, finding: Finding) -> str:
        # The id must not depend on the attempt's number, which only the database knows.
        first = self._processes.get(0) or self._processes.get(min(self._processes, default=0), self._job.attempt)
        origin = repr((self._job.key, first, self._launch, finding.anchor))
        return hashlib.blake2b(origin.encode(), digest_size=8).hexdigest()


def _may_be_caused_by_lag(finding: Finding, now: float, *, ended: bool) -> bool:
    """Return whether unread batches could disprove the finding, by ending a silence or showing an earlier death."""
    return finding.about_silence or (
        finding.verdict is Verdict.EXITED and not ended and now - finding.since < _MAX_LAG_S
    )


def _resolve(incident: Incident, resolution: str, unix_s: float) -> None:
    incident.diagnosis = resolve(incident.diagnosis, resolution, incident.lasted_until_s, unix_s)
