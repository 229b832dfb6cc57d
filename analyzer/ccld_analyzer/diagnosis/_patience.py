"""How long a wait must last before it is a stall."""

import statistics

from ..state._job import Job, Rank

# Long enough for a slow start or a small checkpoint, and short enough to name a stalled rank within 10 s.
SHORTEST_PATIENCE_S = 5.0
# A pause is the job's rhythm once it has come this often lately, or until the job has shown that it can go faster.
_RECURRENCES = 3
_MOVES_TO_FORGET, _STEPS_TO_FORGET = 3, 2
_MARGIN = 1.5
# Ranks of one job keep the same rhythm, so a large job needs only some of them asked.
_RANKS_ASKED = 64


def patience_s(job: Job) -> float:
    ranks = list(job.ranks.values())
    usual = [_usual_pause_s(rank) for rank in ranks[:: len(ranks) // _RANKS_ASKED + 1]]
    learned = max(SHORTEST_PATIENCE_S, _MARGIN * statistics.median_high(usual or [0.0]))
    return min(learned, job.hang_after_s)


def _usual_pause_s(rank: Rank) -> float:
    pauses = list(rank.pauses)
    recurring = sorted(pause.seconds for pause in pauses)[-_RECURRENCES] if len(pauses) >= _RECURRENCES else 0.0
    if rank.steps:
        latest = [pause for pause in pauses if rank.steps - pause.steps < _STEPS_TO_FORGET]
    else:
        latest = pauses[-_MOVES_TO_FORGET:]
    return max([recurring, *(pause.seconds for pause in latest)])
