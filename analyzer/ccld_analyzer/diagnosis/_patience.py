"""How long a wait must last before it is a stall."""

import statistics

from ..state._job import Job

# Long enough for a slow start or a small checkpoint, and short enough to name a stalled rank within 10 s.
SHORTEST_PATIENCE_S = 5.0
# A pause is the job's rhythm once it has come this often lately. Start-up makes one or two long ones.
_RECURRENCES = 3
_MARGIN = 1.5
# Ranks of one job keep the same rhythm, so a large job needs only some of them asked.
_RANKS_ASKED = 64


def patience_s(job: Job) -> float:
    ranks = list(job.ranks.values())
    usual = [
        sorted(rank.pauses_s)[-_RECURRENCES] if len(rank.pauses_s) >= _RECURRENCES else 0.0
        for rank in ranks[:: len(ranks) // _RANKS_ASKED + 1]
    ]
    learned = max(SHORTEST_PATIENCE_S, _MARGIN * statistics.median_high(usual or [0.0]))
    return min(learned, job.hang_after_s)
