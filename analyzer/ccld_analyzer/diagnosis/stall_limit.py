"""The stall limit: how long a wait must last before it counts as a stall. It is learned from a job's usual pauses.

A pause that ccld knows by its place or by its work needs no higher limit, so it delays no stall elsewhere.
"""

import statistics
from collections.abc import Collection

from ..state.job import Job
from ..state.ranks import Pause, Rank

# Long enough for a slow start or a small checkpoint, and short enough to name a stalled rank within 10 s.
MIN_STALL_LIMIT_S = 5.0
# A pause is usual if it has recurred this often lately. A single pause is usual until the job has made this many
# optimizer steps since, or without an optimizer, this many moves.
_RECURRENCES, _STEPS_TO_FORGET, _MOVES_TO_FORGET = 3, 2, 3
_MARGIN = 1.5
# All ranks of a job pause for similar times, so a sample is enough.
_RANKS_SAMPLED = 64
# Each rank sees one pause last up to this much more or less: agents read once a second, and ranks arrive in turn.
_SAME_PAUSE_S = 2.5


def stall_limit_s(job: Job) -> float:
    ranks = job.rank_table.views
    explained_s = job.long_pauses.explained_s
    usual = [_usual_pause_s(rank, explained_s) for rank in ranks[:: len(ranks) // _RANKS_SAMPLED + 1]]
    learned = max(MIN_STALL_LIMIT_S, _MARGIN * statistics.median_high(usual or [0.0]))
    return min(learned, job.hang_after_s)


def _usual_pause_s(rank: Rank, explained_s: Collection[float]) -> float:
    if rank.pauses.array()[:, 0].max(initial=0) <= MIN_STALL_LIMIT_S / _MARGIN:
        return 0.0
    pauses = [one._replace(seconds=0.0) if _is_explained(one, explained_s) else one for one in rank.pauses]
    steps = rank.steps
    recurring = sorted(pause.seconds for pause in pauses)[-_RECURRENCES] if len(pauses) >= _RECURRENCES else 0.0
    latest = [recurring]
    for place, pause in enumerate(pauses):
        fresh = steps - pause.steps < _STEPS_TO_FORGET if steps else len(pauses) - place <= _MOVES_TO_FORGET
        if fresh and not _follows_quick_steps(pause, pauses[max(place - _MOVES_TO_FORGET, 0) : place]):
            latest.append(pause.seconds)
    return max(latest)


def _is_explained(pause: Pause, explained_s: Collection[float]) -> bool:
    # The late rank's own pause also includes its part of the step.
    return any(one - _SAME_PAUSE_S <= pause.seconds <= _MARGIN * one + _SAME_PAUSE_S for one in explained_s)


def _follows_quick_steps(pause: Pause, before: list[Pause]) -> bool:
    """Return whether a pause came straight after quick steps, as a checkpoint does. Such a pause is not usual."""
    quick = all(earlier.seconds < MIN_STALL_LIMIT_S / _MARGIN for earlier in before)
    return bool(before) and quick and pause.steps - before[0].steps >= _STEPS_TO_FORGET
