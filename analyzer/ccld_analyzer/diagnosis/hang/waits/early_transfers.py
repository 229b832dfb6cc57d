"""Finds sends and receives on a GPU that were posted early, and do not block their rank."""

import numpy as np

from ....state.columns import Column, run_starts, spans
from ....state.job import Job
from ...peers import do_the_same_work, pipelines
from .graph import Held, Lacked
from .holds import TRANSFER, Holds


def harmless_transfers(job: Job, now: float, firsts: Holds, early: Column, held: Held, lacked: Lacked) -> Column:
    """Return a mask of the waits for open transfers that do not explain why their rank is missing from a collective.

    A transfer is harmless if a peer reached that collective with a similar one open. `early` marks the waits that
    were seen running, and may have been posted ahead of time.
    """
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
    alike = do_the_same_work(job, pipelines(job, now))
    compared = ~transfer & alike[job.member_table.communicator[firsts.member]]

    def open_transfers(collectives: Column, ranks: Column) -> tuple[Column, Column]:
        """Return these ranks' open transfers, each with a key that is equal for similar ones at one collective."""
        places = spans((counts.cumsum() - counts)[ranks], counts[ranks])
        return waits[places], np.repeat(collectives, counts[ranks]) * len(shapes) + shapes[places]

    late, arrived = absent & compared[lacked.wait], compared[held.wait]
    transfers, keys = open_transfers(lacked.wait[late], lacked.rank[late])
    harmless[transfers[np.isin(keys, open_transfers(held.wait[arrived], held.rank[arrived])[1])]] = True
    return harmless


def _labels(*columns: Column) -> Column:
    """Label the rows of these columns, so that equal rows get equal labels."""
    order, labels = np.lexsort(columns), np.empty(len(columns[0]), np.int64)
    labels[order] = np.cumsum(np.any([run_starts(column[order]) for column in columns], axis=0)) - 1
    return labels
