"""Tells what a job's waiting for late ranks comes from: a pause, or work that differs from step to step."""

from typing import NamedTuple

import numpy as np

from ...diagnosis.slow.measures.time_split import Split
from ...schema.report import Diagnosis
from ...schema.verdicts import HANG_CLASSES, Severity
from ...state.accounts import RankSums
from ...state.columns import Column
from ...state.job import Job
from ...state.vitals import Usage, growths

# Waiting counts as a one-off pause if this share of it came in one burst.
_AT_ONCE = 0.7
# If even the busiest rank waits for this part of the mean waiting, the ranks take turns to be late.
_IN_TURN = 0.25
# Jitter makes ranks wait for less than this share of the time that they could compute.
_BEYOND_JITTER = 0.07
# In a shorter step, the scheduler's own jitter looks like uneven work.
_MIN_STEP_S = 0.03
# Sends and receives that take this share of the time make a pipeline, whose stages wait in turn by design.
_STAGED = 0.02
_RANKS_SAMPLED = 64


class Waiting(NamedTuple):
    paused_s: float = 0.0  # the part that is due to a pause or a past fault, and not to the usual step
    uneven: bool = False  # in most steps, a different rank has the most work


def explain_waiting(job: Job, split: Split, diagnoses: list[Diagnosis], since: float, since_unix_s: float) -> Waiting:
    """Explain the waiting in a split that began at `since` on the analyzer's clock."""
    ends = (one.resolved_at for one in diagnoses if one.resolution == "recovered" and _kept_ranks_waiting(one))
    paused = any(one.ended_at > since for one in job.long_pauses.past)
    if paused or any(end and end.timestamp() > since_unix_s for end in ends):
        return Waiting(split.waiting_s)
    burst_s = min(job.accounts.burst_s(), split.waiting_s)
    if burst_s >= _AT_ONCE * split.waiting_s:
        return Waiting(burst_s)
    return Waiting(uneven=_is_beyond_jitter(job, split) and _is_in_turn(split) and _is_lasting(job, split))


def computing(sums: RankSums) -> Column:
    """Return the share of time spent computing, for each rank that has reported."""
    clock_s, idle_s, hidden_s = (part[sums.clock_s > 0] for part in sums[:3])
    return np.asarray((idle_s + hidden_s) / clock_s)


def _kept_ranks_waiting(diagnosis: Diagnosis) -> bool:
    return diagnosis.severity != Severity.INFO or diagnosis.kind in HANG_CLASSES


def _is_beyond_jitter(job: Job, split: Split) -> bool:
    table = job.rank_table
    grown = growths(table.usage, np.arange(0, len(table), len(table) // _RANKS_SAMPLED + 1), split.span_s)
    spans_s, queued_s = (grown[:, Usage._fields.index(name)] for name in ("at", "run_queue_s"))
    # Waits for a core hit ranks at random, and cause waiting of about half their length.
    queueing = float((queued_s / np.where(spans_s > 0, spans_s, np.inf)).mean())
    beyond_s = split.waiting_s - queueing / 2 * split.clock_s
    long_steps = split.step_s is None or split.step_s >= _MIN_STEP_S
    return long_steps and beyond_s >= _BEYOND_JITTER * (split.computation_s + split.waiting_s)


def _is_in_turn(split: Split) -> bool:
    """Return whether ranks of one role wait for each other, and not all for the same one."""
    steps, shares = split.ranks.steps[split.ranks.clock_s > 0], computing(split.ranks)
    if split.staged_s >= _STAGED * split.clock_s or steps.any() != steps.all():
        return False
    waiting = split.waiting_s / split.clock_s
    return bool(waiting - (shares.max() - shares.mean()) >= _IN_TURN * waiting)


def _is_lasting(job: Job, split: Split) -> bool:
    """Return whether a typical 5 s of the split has at least half of its rate of waiting."""
    pages = [computing(sums) for sums in job.accounts.by_page() if sums.clock_s.any()]
    typical = sorted(float(shares.mean()) for shares in pages)[len(pages) // 2]
    return bool(typical - computing(split.ranks).mean() <= split.waiting_s / split.clock_s / 2)
