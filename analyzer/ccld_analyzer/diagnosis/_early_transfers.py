"""A GPU's open transfer does not keep a rank from a collective that a peer reached with the same one open."""

import numpy as np

from ..state.columns import Column, run_starts, spans
from ..state.job import Job
from . import peers as _peers
from ._graph import Held, Lacked
from ._holds import TRANSFER, Holds


def excused(job: Job, now: float, firsts: Holds, early: Column, held: Held, lacked: Lacked) -> Column:
    """By wait. `early` are those that were seen running, and may have been posted ahead of time."""
    harmless, transfer, absent = np.zeros(len(early), bool), firsts.counted_by == TRANSFER, ~lacked.halted
    edges = np.flatnonzero(absent & (early & transfer)[lacked.wait])
    if not len(edges):
        return harmless
    waits, numbers = lacked.wait[edges], job.rank_table.number
    holders = held.rank[held.wait.searchsorted(waits)]
    order = holders.argsort(kind="stable")
    waits, holders, peers = waits[order], holders[order], lacked.rank[edges[order]]
    shapes = _labels(firsts.operation["function"][waits], firsts.number[waits], numbers[peers] - numbers[holders])
    counts = np.bincount(holders, minlength=len(numbers))
    alike = _peers.do_the_same_work(job, _peers.pipelines(job, now))
    compared = ~transfer & alike[job.member_table.communicator[firsts.member]]

    def open_transfers(collectives: Column, ranks: Column) -> tuple[Column, Column]:
        """Of each of these ranks: the transfer, and a key for its shape beside that collective."""
        places = spans((counts.cumsum() - counts)[ranks], counts[ranks])
        return waits[places], np.repeat(collectives, counts[ranks]) * len(shapes) + shapes[places]

    late, arrived = absent & compared[lacked.wait], compared[held.wait]
    transfers, keys = open_transfers(lacked.wait[late], lacked.rank[late])
    harmless[transfers[np.isin(keys, open_transfers(held.wait[arrived], held.rank[arrived])[1])]] = True
    return harmless


def _labels(*columns: Column) -> Column:
    """Equal for equal rows."""
    order, labels = np.lexsort(columns), np.empty(len(columns[0]), np.int64)
    labels[order] = np.cumsum(np.any([run_starts(column[order]) for column in columns], axis=0)) - 1
    return labels
