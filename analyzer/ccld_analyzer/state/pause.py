"""Detects a job that a signal or its cgroup has paused as a whole. Its hosts stop and resume a moment apart."""

import math

from .columns import Column
from .ranks import Ranks

# Hosts that stop or resume within this time count as doing so together. It is shorter than any stall limit.
TOGETHER_S = 4.0
# An agent reports every second. If one that runs inside the job is silent for this long, it may be paused too.
_SILENT_S = 2.0
# After the last host resumes, operations that spanned the pause take this long to be reported.
_AFTERMATH_S = 2.0


def is_paused(ranks: Ranks, now: float) -> bool:
    """Return whether every rank is paused, or has only just resumed."""
    resumed = now - ranks.resumed_at < TOGETHER_S + 1  # the last host's report takes a second
    left = ranks.gone & ~ranks.failed  # a rank that failed was running while the others were stopped
    return bool((resumed | ~ranks.gone).any() and (resumed | left | _halted(ranks, now)).all())


def may_be_pausing(ranks: Ranks, now: float) -> bool:
    """Return whether some ranks stopped so recently that the others may be about to stop too."""
    halted = _halted(ranks, now)
    if not halted.any():
        return False
    stopped_at = ranks.liveness_at[halted & ranks.stopped].min(initial=math.inf)
    silent_at = ranks.received_at[halted & ~ranks.stopped].min(initial=math.inf) + _SILENT_S
    return bool(now - min(stopped_at, silent_at) < TOGETHER_S)


def _halted(ranks: Ranks, now: float) -> Column:
    with_agent: Column = ranks.own_agent & (now - ranks.received_at > _SILENT_S)
    return ~ranks.gone & (with_agent | (ranks.stopped & ~ranks.silent(now)))


class LastPause:
    """The lasting effects of the job's most recent pause."""

    def __init__(self) -> None:
        self._seen_at = -math.inf
        self._failed_before = False
        self.timed_out = False  # operations failed on resuming, as their timeouts ran during the pause

    def note(self, ranks: Ranks, now: float) -> None:
        if is_paused(ranks, now):
            self._seen_at = now
        failed = bool(ranks.failed.any())
        self.timed_out = failed and (self.timed_out or (self.distorts_timing(now) and not self._failed_before))
        self._failed_before = failed

    def distorts_timing(self, now: float) -> bool:
        """Return whether the times that agents report now may include the pause."""
        return now - self._seen_at < _AFTERMATH_S
