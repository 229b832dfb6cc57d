"""Waits in kernels that are not NCCL's, such as DeepEP's and vLLM's. Only utilisation shows them."""

import numpy as np

from ..state.answers import GpuUse
from ..state.columns import marked
from ._case import Case
from ._gpu_use import lasting_use, using
from ._wait import Wait

# A stack that keeps changing on any of so many busy ranks shows that they are working, and not waiting.
_RANKS_EXAMINED = 2


def add_bypass_wait(case: Case) -> None:
    """In a job that has such kernels, take busy GPUs that no late rank explains to be waiting for the few idle ones."""
    job, graph, ranks = case.job, case.graph, case.job.rank_table
    quiet = ranks.resting & ~ranks.gone & (ranks.quiet_s >= case.ask_after_s)
    if not (case.bypassing and (quiet | ranks.gone).all()):
        return
    case.requests.survey.update(ranks.number[quiet].tolist())
    held_by_others = marked(graph.held.rank[graph.waits.lacking[graph.held.wait] > 0], len(graph.ranks))[: len(ranks)]
    free = ~graph.holders[: len(ranks)]
    idle = using(job, case.now, GpuUse.IDLE, quiet & free, lastingly=False)
    busy = using(job, case.now, GpuUse.BUSY, quiet & ~ranks.stopped, lastingly=False)
    waiting, absent = ranks.at(busy & ~held_by_others & ranks.bypasses), ranks.at(idle)
    # Where every busy GPU has an operation of NCCL's to be stuck in, the idle ranks may be bystanders.
    unexplained = busy & ranks.bypasses & free
    if not (unexplained.any() and 0 < len(absent) <= np.count_nonzero(busy)):
        return
    # They are examined while their use is still too new to believe, or the verdict would wait for one after the other.
    case.requests.examine.update(rank.number for rank in absent[:_RANKS_EXAMINED])
    working = [case.is_working(rank, rank.quiet_s) for rank in waiting[:_RANKS_EXAMINED]]
    if set(working) == {False} and all(lasting_use(rank, case.now) for rank in waiting[:_RANKS_EXAMINED] + absent):
        wait = Wait(None, "bypass", "a kernel outside NCCL", holders=waiting, absent=absent, guessed=True)
        graph.add([wait], blocked=False)
