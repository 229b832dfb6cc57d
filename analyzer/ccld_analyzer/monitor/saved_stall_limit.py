"""A job's learned patience, carried across the analyzer's restart."""

import math

from ..diagnosis.finding import Finding
from ..diagnosis.stall_limit import stall_limit_s
from ..schema.verdicts import Severity, Verdict
from ..state.job import Job

_MEASURED_EVERY_S = 5.0
# In this many times its patience, a job makes enough of its usual pauses for them to be learned again.
_RELEARNED_WITHIN = 4


class Rhythm:
    def __init__(self) -> None:
        self.patience_s = 0.0  # to be stored
        self._recalled_s = 0.0
        self._relearned_at = self._measured_at = -math.inf

    def recall(self, stored_s: float, now: float) -> None:
        self.patience_s = self._recalled_s = stored_s
        self._relearned_at = now + _RELEARNED_WITHIN * stored_s

    def measure(self, job: Job, now: float) -> None:
        if now >= max(self._relearned_at, self._measured_at + _MEASURED_EVERY_S):
            self.patience_s, self._measured_at = stall_limit_s(job), now

    def excuses(self, finding: Finding, now: float) -> bool:
        """The analyzer that knew the job would still have taken this wait for a usual one."""
        is_wait = (finding.hung or finding.verdict is Verdict.BUSY) and finding.severity != Severity.CRITICAL
        return is_wait and now < self._relearned_at and now - finding.since < self._recalled_s
