"""Clears latecomers that may only be waiting for another latecomer, as for the lock of a build or a download."""

from ...state.ranks import Liveness, Rank
from .case import Case

# Once the rank that did the work has joined, the ranks that waited for it may need this long to show work themselves.
_WAKES_WITHIN_S = 3.0


def clear_waiting_latecomers(case: Case) -> None:
    """Keep the rules from blaming an idle latecomer while another works, or has just joined."""
    found = [rank for rank in case.job.latecomers.values() if not rank.silent(case.now)]
    idle = [rank for rank in found if rank.liveness is Liveness.ALIVE and not _has_worked_lately(case, rank)]
    if idle and (any(_has_worked_lately(case, rank) for rank in found) or _has_new_rank(case)):
        case.explained.update(idle)
        case.requests.search.update(rank.number for rank in idle)


def _has_worked_lately(case: Case, rank: Rank) -> bool:
    if (found := rank.examination) is None:
        return False
    signs = (found.work, found.workless_s), (found.computing, found.computed_s_ago)
    return any(sign and age_s < case.stall_limit_s for sign, age_s in signs)


def _has_new_rank(case: Case) -> bool:
    return any(case.now - rank.born_at < _WAKES_WITHIN_S for rank in case.job.ranks.values())
