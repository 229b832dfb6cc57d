"""Keeps a job's stall limit, the longest wait that is normal for the job, across a restart of the analyzer."""

import math

from ..diagnosis.finding import Finding
from ..diagnosis.stall_limit import stall_limit_s
from ..schema.verdicts import Severity, Verdict
from ..state.job import Job

_MEASURED_EVERY_S = 5.0
# After this many times its stall limit, a job has made enough of its usual pauses for ccld to learn them again.
_RELEARNED_WITHIN = 4


class SavedStallLimit:
    def __init__(self) -> None:
        self.seconds = 0.0  # the value to save
        self._restored_s = 0.0
        self._relearned_at = self._measured_at = -math.inf

    def restore(self, stored_s: float, now: float) -> None:
        self.seconds = self._restored_s = stored_s
        self._relearned_at = now + _RELEARNED_WITHIN * stored_s

    def measure(self, job: Job, now: float) -> None:
        if now >= max(self._relearned_at, self._measured_at + _MEASURED_EVERY_S):
            self.seconds, self._measured_at = stall_limit_s(job), now

    def excuses(self, finding: Finding, now: float) -> bool:
        """Return whether the finding is a wait below the stall limit that was saved before the analyzer restarted."""
        is_wait = (finding.hung or finding.verdict is Verdict.BUSY) and finding.severity != Severity.CRITICAL
        return is_wait and now < self._relearned_at and now - finding.since < self._restored_s
