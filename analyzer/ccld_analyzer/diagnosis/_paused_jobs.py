"""A job that is paused as a whole has no fault. This takes out the findings that a pause alone would bring about."""

from dataclasses import replace
from signal import SIGABRT, SIGTERM

from ..schema.verdicts import MISMATCHES, Remedy, Severity, Verdict
from ..state.job import Job
from ..state.pause import is_paused, may_be_pausing
from .finding import Finding

# What PyTorch and its launcher end a rank with, when an operation times out.
_TIMEOUT_ERRORS = ("RuntimeError", "TimeoutError", "SystemExit", "DistError", "DistBackendError", "DistNetworkError")
_TIMEOUT_SIGNALS = (0, SIGABRT, SIGTERM)


def excuse_pause(job: Job, now: float, findings: list[Finding]) -> list[Finding]:
    if not job.coverage.has_timing:
        return findings
    if job.pause.timed_out:
        return [one for one in findings if _is_beyond_doubt(job, one)] or [_timed_out(job, now)]
    if not findings:
        return findings
    if is_paused(job.rank_table, now):
        unheard = [
            _perhaps_paused(one) for one in findings if one.verdict is Verdict.TELEMETRY_MISSING and not one.waiting
        ]
        return [replace(one, hung=False) for one in findings if _is_beyond_doubt(job, one)] + unheard
    if may_be_pausing(job.rank_table, now):
        return [one for one in findings if not (one.verdict is Verdict.FROZEN or one.about_silence)]
    return findings


def _is_beyond_doubt(job: Job, finding: Finding) -> bool:
    """Tells whether no pause could have caused it."""
    if finding.verdict is Verdict.EXITED and job.pause.timed_out:
        return bool(finding.culprits) and all(_died_of_its_own(job, number) for number in finding.culprits)
    failed_gpu = finding.verdict is Verdict.GPU_FAULT and bool(finding.seen_by_agents)
    return failed_gpu or finding.verdict is Verdict.EXITED or finding.verdict in MISMATCHES


def _died_of_its_own(job: Job, number: int) -> bool:
    rank = job.ranks[number]
    return rank.exception not in _TIMEOUT_ERRORS if rank.exception else rank.signal not in _TIMEOUT_SIGNALS


def _perhaps_paused(silence: Finding) -> Finding:
    return replace(
        silence,
        severity=Severity.INFO,
        remedy=Remedy.NONE,
        evidence=("The agents there are part of the job, so they stop when it is paused. No rank is seen running.",),
        path=("Is every rank reported? No.", "Could the whole job be paused? Yes."),
        action="Nothing, if the job is paused. If it is not, see whether its hosts answer.",
    )


def _timed_out(job: Job, now: float) -> Finding:
    return Finding(
        verdict=Verdict.INSUFFICIENT_EVIDENCE,
        severity=Severity.INFO,
        remedy=Remedy.RESTART_JOB,
        anchor="paused",
        since=now,
        summary="The whole job was paused, and its operations failed as it went on. No rank is named.",
        evidence=("The timeout of an operation keeps running while its ranks are paused.",),
        path=("Did an operation fail? Yes.", "Had the whole job just been paused? Yes."),
        action="Restart the job. Give `init_process_group` a `timeout` that is longer than the job's pauses.",
    )
