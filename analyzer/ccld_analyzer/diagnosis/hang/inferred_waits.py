"""Adds waits to the graph that no quiet rank's operation shows, but that call counts or GPU utilisation imply."""

import numpy as np

from ...state.answers import GpuUse
from ..finding import MAX_SIMILAR
from .case import Case
from .waits.gpu_use import lasting_use, using
from .waits.graph import Wait

# If the stack keeps changing on any of this many ranks with busy GPUs, they are working, and not waiting.
_RANKS_EXAMINED = 2


def add_waits_of_leaders(case: Case) -> None:
    """Add a wait where most members of a communicator have made a call that a quiet member has not.

    Their GPUs wait for that member, or soon will, while their hosts go on queueing work for a long time.
    """
    job, graph, table = case.job, case.graph, case.job.communicator_table
    led_s, waits = case.now - table.led_since, []
    for communicator in table.at(np.flatnonzero(led_s >= case.ask_after_s)[:MAX_SIMILAR]):
        first = table.first.item(communicator.row)
        rows = slice(first, first + communicator.size)
        call, ranks = table.led_from.item(communicator.row) + 1, job.member_table.rank[rows]
        ahead, resting = job.member_table.calls[rows] >= call, job.rank_table.is_quiet[ranks]
        if (ranks < 0).any() or (ahead & resting).any() or 2 * ahead.sum() < communicator.size:
            continue  # a quiet rank that is ahead has its waits in the graph already
        late = graph.ranks_at(ranks[~ahead & resting & ~graph.holders[ranks]])
        case.requests.survey.update(rank.number for rank in late)
        # A rank that only waits for its own GPU to catch up blocks nobody.
        late = [rank for rank in late if not rank.unconfirmed or lasting_use(rank, case.now) is GpuUse.IDLE]
        if late:
            anchor, holders = f"{communicator.id:x}:{('call', call, -1, -1)}", graph.ranks_at(ranks[ahead])
            waited_s = min(led_s.item(communicator.row), max(rank.quiet_s for rank in late))
            waits.append(Wait(communicator, anchor, f"call {call}", holders=holders, absent=late, waited_s=waited_s))
    if waits:
        graph.add(waits, blocked=False)


def add_bypass_wait(case: Case) -> None:
    """Add a wait of busy GPUs for the few idle ones, in a job whose kernels communicate outside NCCL.

    DeepEP and vLLM have such kernels. Only GPU utilisation shows a wait in them.
    """
    job, graph, ranks = case.job, case.graph, case.job.rank_table
    quiet = ranks.is_quiet & ~ranks.gone & (ranks.quiet_s >= case.ask_after_s)
    if not (case.bypassing and (quiet | ranks.gone).all()):
        return
    case.requests.survey.update(ranks.number[quiet].tolist())
    held_by_others = graph.ranks_in(graph.waits.lacking > 0)[: len(ranks)]
    free = ~graph.holders[: len(ranks)]
    idle = using(job, case.now, GpuUse.IDLE, quiet & free, lastingly=False)
    busy = using(job, case.now, GpuUse.BUSY, quiet & ~ranks.stopped, lastingly=False)
    waiting, absent = ranks.at(busy & ~held_by_others & ranks.bypasses), ranks.at(idle)
    # Where every busy GPU has an operation of NCCL's to be stuck in, the idle ranks may be bystanders.
    unexplained = busy & ranks.bypasses & free
    if not (unexplained.any() and 0 < len(absent) <= np.count_nonzero(busy)):
        return
    # Request stacks before the utilisation has lasted long enough to count, so that the two delays overlap.
    case.requests.examine.update(rank.number for rank in absent[:_RANKS_EXAMINED])
    working = [case.is_working(rank, rank.quiet_s) for rank in waiting[:_RANKS_EXAMINED]]
    if set(working) == {False} and all(lasting_use(rank, case.now) for rank in waiting[:_RANKS_EXAMINED] + absent):
        wait = Wait(None, "bypass", "a kernel outside NCCL", holders=waiting, absent=absent, guessed=True)
        graph.add([wait], blocked=False)
