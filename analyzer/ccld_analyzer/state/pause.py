"""A job that is paused as a whole, by a signal or by its cgroup. Its nodes stop, and go on, a moment apart."""

import math

from .columns import Column
from .ranks import Ranks

# Nodes that stop or go on within this long of each other do so together. It is less than any wait that counts.
TOGETHER_S = 4.0
# An agent reports every second. One that is part of the job, and has not done so for this long, may be paused with it.
_UNHEARD_S = 2.0
# After the last node has gone on, for the operations that spanned the pause to be reported.
_AFTERMATH_S = 2.0


def is_paused(ranks: Ranks, now: float) -> bool:
    """Tells whether every rank is paused, or has only just gone on."""
    resumed = now - ranks.resumed_at < TOGETHER_S + 1  # news of the last node takes a second
    left = ranks.gone & ~ranks.failed  # one that the others let down was running while they stood still
    return bool((resumed | ~ranks.gone).any() and (resumed | left | _halted(ranks, now)).all())


def may_be_pausing(ranks: Ranks, now: float) -> bool:
    """Tells whether the first ranks have halted so lately that the others may be about to."""
    halted = _halted(ranks, now)
    if not halted.any():
        return False
    stopped_at = ranks.liveness_at[halted & ranks.stopped].min(initial=math.inf)
    unheard_at = ranks.received_at[halted & ~ranks.stopped].min(initial=math.inf) + _UNHEARD_S
    return bool(now - min(stopped_at, unheard_at) < TOGETHER_S)


def _halted(ranks: Ranks, now: float) -> Column:
    with_agent: Column = ranks.own_agent & (now - ranks.received_at > _UNHEARD_S)
    return ~ranks.gone & (with_agent | (ranks.stopped & ~ranks.silent(now)))


class LastPause:
    """What the job's latest pause has left behind."""

    def __init__(self) -> None:
        self._seen_at = -math.inf
        self._failed_before = False
        self.timed_out = False  # operations began to fail as the job went on: their timeouts ran through the pause

    def note(self, ranks: Ranks, now: float) -> None:
        if is_paused(ranks, now):
            self._seen_at = now
        failed = bool(ranks.failed.any())
        self.timed_out = failed and (self.timed_out or (self.distorts_timing(now) and not self._failed_before))
        self._failed_before = failed

    def distorts_timing(self, now: float) -> bool:
        """Tells whether the times that agents report now may include the pause."""
        return now - self._seen_at < _AFTERMATH_S
