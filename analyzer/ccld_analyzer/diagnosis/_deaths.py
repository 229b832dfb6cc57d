"""Culprits and suspects among dead ranks. Most die of another's death, by an error or at the launcher's hand."""

import networkx

from ..state._job import Ending, Rank
from ._waits import Wait

# When a job is cancelled its ranks die within moments of each other, and the first to go is no culprit.
OUTLIVED_BY_S = 1.5


def first_to_die(graph: networkx.DiGraph, dead: list[Rank]) -> tuple[list[Rank], list[Rank]]:
    """`dead` are at the ends of the waits: others needed them, and no operation of their own had failed."""
    if any(rank.exception == "KeyboardInterrupt" for rank in dead):
        return [], []
    if raised := [rank for rank in dead if rank.ending is Ending.EXCEPTION]:
        return raised, []
    if not any(_was_missed(rank, wait) for rank in dead for wait in graph.predecessors(rank)):
        return [], []
    first_at = min(rank.liveness_at for rank in dead)
    first = [rank for rank in dead if rank.liveness_at < first_at + OUTLIVED_BY_S]
    # A launcher's SIGTERM can explain every other ending, and always explains a handler's exception.
    of_their_own_accord = [rank for rank in first if rank.ending is Ending.EXIT]
    first = of_their_own_accord or [rank for rank in first if rank.ending is not Ending.SIGNAL] or first
    return (first, []) if len(first) == 1 else ([], first)


def _was_missed(rank: Rank, wait: Wait) -> bool:
    """Its death was a surprise to the others, and not one of many in a job that was cancelled."""
    if wait.failed_on and rank.ending is Ending.EXIT:
        return True
    if rank.ending is not Ending.SIGNAL and any(holder.ending is Ending.EXCEPTION for holder in wait.failed_on):
        return True
    outlived = (holder for holder in wait.holders if not holder.dead and holder.quiet_s >= OUTLIVED_BY_S)
    return any(holder.heard_at - rank.liveness_at >= OUTLIVED_BY_S for holder in outlived)
