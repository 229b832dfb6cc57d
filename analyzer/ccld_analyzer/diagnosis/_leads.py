"""Waits of ranks that are still making calls. A host goes on queueing work for a GPU that has long been stuck."""

import numpy as np

from ..state.answers import GpuUse
from ._case import Case
from ._gpu_use import lasting_use
from ._wait import Wait
from .finding import MAX_SIMILAR


def add_waits_of_leaders(case: Case) -> None:
    """Where most members have made a call that a resting one has not, their GPUs wait for it, or soon will."""
    job, graph, table = case.job, case.graph, case.job.communicator_table
    led_s, waits = case.now - table.led_since, []
    for communicator in table.at(np.flatnonzero(led_s >= case.ask_after_s)[:MAX_SIMILAR]):
        first = table.first.item(communicator.row)
        rows = slice(first, first + communicator.size)
        call, ranks = table.led_from.item(communicator.row) + 1, job.member_table.rank[rows]
        ahead, resting = job.member_table.calls[rows] >= call, job.rank_table.resting[ranks]
        if (ranks < 0).any() or (ahead & resting).any() or 2 * ahead.sum() < communicator.size:
            continue  # a leader that rests shows its own waits
        late = graph.ranks_at(ranks[~ahead & resting & ~graph.holders[ranks]])
        case.requests.survey.update(rank.number for rank in late)
        # A rank that only waits for its own GPU to catch up holds nobody.
        late = [rank for rank in late if not rank.unconfirmed or lasting_use(rank, case.now) is GpuUse.IDLE]
        if late:
            anchor, holders = f"{communicator.id:x}:{('call', call, -1, -1)}", graph.ranks_at(ranks[ahead])
            waited_s = min(led_s.item(communicator.row), max(rank.quiet_s for rank in late))
            waits.append(Wait(communicator, anchor, f"call {call}", holders=holders, absent=late, waited_s=waited_s))
    if waits:
        graph.add(waits, blocked=False)
