"""How long a wait must last before it is a stall."""

import statistics

from ..state._job import Job
from ..state._ranks import Pause, Rank

# Long enough for a slow start or a small checkpoint, and short enough to name a stalled rank within 10 s.
SHORTEST_PATIENCE_S = 5.0
# A pause is the job's rhythm once it has come this often lately, or until the job has shown that it can go faster.
_RECURRENCES = 3
_MOVES_TO_FORGET, _STEPS_TO_FORGET = 3, 2
_MARGIN = 1.5
# Ranks of one job keep the same rhythm, so a large job needs only some of them asked.
_RANKS_ASKED = 64


def patience_s(job: Job) -> float:
    ranks = job.rank_table.views
    usual = [_usual_pause_s(rank) for rank in ranks[:: len(ranks) // _RANKS_ASKED + 1]]
    learned = max(SHORTEST_PATIENCE_S, _MARGIN * statistics.median_high(usual or [0.0]))
    return min(learned, job.hang_after_s)


def _usual_pause_s(rank: Rank) -> float:
    if rank.pauses.array()[:, 0].max(initial=0) <= SHORTEST_PATIENCE_S / _MARGIN:
        return 0.0
    pauses, steps = list(rank.pauses), rank.steps
    recurring = sorted(pause.seconds for pause in pauses)[-_RECURRENCES] if len(pauses) >= _RECURRENCES else 0.0
    latest = [recurring]
    for place, pause in enumerate(pauses):
        fresh = steps - pause.steps < _STEPS_TO_FORGET if steps else len(pauses) - place <= _MOVES_TO_FORGET
        if fresh and not _follows_quick_steps(pause, pauses[max(place - _MOVES_TO_FORGET, 0) : place]):
            latest.append(pause.seconds)
    return max(latest)


def _follows_quick_steps(pause: Pause, before: list[Pause]) -> bool:
    """As a checkpoint does."""
    quick = all(earlier.seconds < SHORTEST_PATIENCE_S / _MARGIN for earlier in before)
    return bool(before) and quick and pause.steps - before[0].steps >= _STEPS_TO_FORGET
