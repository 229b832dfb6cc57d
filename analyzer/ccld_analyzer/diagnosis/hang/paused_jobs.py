"""Removes the findings that a pause of the whole job would cause, since a paused job has no fault."""

from dataclasses import replace
from signal import SIGABRT, SIGTERM

from ...schema.verdicts import MISMATCHES, Remedy, Severity, Verdict
from ...state.job import Job
from ...state.pause import is_paused, may_be_pausing
from ..finding import Finding

# How PyTorch and its launcher end a rank when an operation times out.
_TIMEOUT_ERRORS = ("RuntimeError", "TimeoutError", "SystemExit", "DistError", "DistBackendError", "DistNetworkError")
_TIMEOUT_SIGNALS = (0, SIGABRT, SIGTERM)


def discount_pause(job: Job, now: float, findings: list[Finding]) -> list[Finding]:
    if not job.coverage.has_timing:
        return findings
    if job.pause.timed_out:
        return [one for one in findings if _stands_despite_pause(job, one)] or [_timed_out(job, now)]
    if not findings:
        return findings
    if is_paused(job.rank_table, now):
        kept = [replace(one, hung=False) for one in findings if _stands_despite_pause(job, one)]
        missing = (one for one in findings if one.verdict is Verdict.TELEMETRY_MISSING and not one.waiting)
        return [*kept, *map(_perhaps_paused, missing)]
    if may_be_pausing(job.rank_table, now):
        return [one for one in findings if not (one.verdict is Verdict.FROZEN or one.about_silence)]
    return findings


def _stands_despite_pause(job: Job, finding: Finding) -> bool:
    if finding.verdict is Verdict.EXITED and job.pause.timed_out:
        return bool(finding.culprits) and all(_failed_by_itself(job, number) for number in finding.culprits)
    failed_gpu = finding.verdict is Verdict.GPU_FAULT and bool(finding.seen_by_agents)
    return failed_gpu or finding.verdict is Verdict.EXITED or finding.verdict in MISMATCHES


def _failed_by_itself(job: Job, number: int) -> bool:
    rank = job.ranks[number]
    return rank.exception not in _TIMEOUT_ERRORS if rank.exception else rank.signal not in _TIMEOUT_SIGNALS


def _perhaps_paused(silence: Finding) -> Finding:
    return replace(
        silence,
        severity=Severity.INFO,
        remedy=Remedy.NONE,
        evidence=("Those agents are part of the job, so they stop when it is paused. No rank is seen running.",),
        path=("Do agents report every rank? No.", "Could the whole job be paused? Yes."),
        action="Nothing, if the job is paused. If it is not, check whether its hosts are up.",
    )


def _timed_out(job: Job, now: float) -> Finding:
    return Finding(
        verdict=Verdict.INSUFFICIENT_EVIDENCE,
        severity=Severity.INFO,
        remedy=Remedy.RESTART_JOB,
        anchor="paused",
        since=now,
        summary="The whole job was paused, and its operations failed when it resumed. No rank is named.",
        evidence=("The timeout of an operation keeps running while its ranks are paused.",),
        path=("Did an operation fail? Yes.", "Had the whole job just been paused? Yes."),
        action="Restart the job. Give `init_process_group` a `timeout` that is longer than the job's pauses.",
    )
