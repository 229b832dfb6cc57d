"""The root of the decision tree."""

from ..state._job import Job
from ._finding import Finding
from ._hangs import find_hangs
from ._mismatches import find_mismatches
from ._patience import patience_s
from ._stragglers import find_stragglers


def diagnose(job: Job, now: float, known_stragglers: frozenset[int] = frozenset()) -> list[Finding]:
    patience = patience_s(job)
    findings: list[Finding] = []
    # After a mismatch ranks stop at different places, and the waits among them say nothing about its cause.
    for finding in find_mismatches(job, now, patience) + find_hangs(job, now, patience):
        if not any(finding.involved & earlier.involved for earlier in findings):
            findings.append(finding)
    return findings + find_stragglers(job, now, known_stragglers)
