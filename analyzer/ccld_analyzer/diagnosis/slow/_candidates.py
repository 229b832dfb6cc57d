"""The members that may be late, found among all communicators at once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...state.columns import Column
from ...state.history import MAX_STRETCHES
from ...state.ranks import Communicator
from ._statistics import FEWEST_STRETCHES, MOST_TESTED_STRETCHES, Shares, Suspicion, lower_medians, suspicions, worst
from ._view import Histories, View

# A pipeline's stage computes for only a part of each step, and the least cost falls with that part, down to this.
_LEAST_COMPUTING = 0.3
# Members in one review, besides those of ranks that are known to be late: a host's ranks in two communicators each.
_MOST_TESTED = 16
_SHARES_AT_ONCE = 1 << 19  # which stay in the processor's cache


class Candidates(NamedTuple):
    tested: dict[Communicator, list[Suspicion]]
    untested: Column  # ranks


def find_candidates(view: View, excused: Column) -> Candidates:
    """The worst of them are to be tested, unless their ranks are in the mask `excused`."""
    if not (parts := [part for histories in view.histories(view.comparable) for part in _screened(view, histories)]):
        return Candidates({}, np.empty(0, np.intp))
    table, found = view.job.communicator_table, np.concatenate(parts)
    ranks = view.job.member_table.rank[table.first[found["table"]] + found["column"]]
    chosen = worth_testing(view, ranks, found["margin"], excused)
    tested: dict[Communicator, list[Suspicion]] = {}
    for suspicion in map(Suspicion._make, found[chosen].tolist()):
        tested.setdefault(table.views[suspicion.table], []).append(suspicion)
    return Candidates(tested, ranks[~chosen])


def worth_testing(view: View, ranks: Column, margins: Shares, excused: Column) -> Column:
    """A mask of suspicions: those of ranks that are known to be late, and the worst of the rest."""
    chosen = view.known_late[ranks]
    chosen[worst(np.where(chosen | excused[ranks], -1, margins), _MOST_TESTED)] = True
    chosen &= ~excused[ranks]
    return chosen


def idle_table(view: View, communicator: Communicator) -> tuple[Shares, Shares, float]:
    """Its members' shares of each stretch outside any operation, the stretches' seconds, and the least cost's scale."""
    history = communicator.history
    histories = Histories(history.cohort, np.array([communicator.row]), np.array([history.row]))
    (table,), (seconds,), (scale,) = _idle_tables(view, histories, MAX_STRETCHES)
    return table[::-1], seconds[::-1], float(scale)


def _screened(view: View, histories: Histories) -> Iterator[Column]:
    """Rows of Suspicion, whose tables are communicators."""
    step = max(_SHARES_AT_ONCE // MOST_TESTED_STRETCHES // histories.cohort.size, 1)
    for first in range(0, len(histories.rows), step):
        part = histories.part(slice(first, first + step))
        tables, seconds, scales = _idle_tables(view, part, MOST_TESTED_STRETCHES)
        if len(found := suspicions(tables, seconds, view.lengths[part.communicators], scales)):
            found["table"] = part.communicators[found["table"]]
            yield found


def _idle_tables(view: View, histories: Histories, most: int) -> tuple[Shares, Shares, Shares]:
    cohort, communicators, rows = histories
    places = cohort.recent(rows, min(most, view.lengths[communicators].max()))
    seconds, steppers = np.maximum(cohort.seconds.take(places), 1e-6), cohort.steppers.take(places)
    tables = cohort.idle.reshape(-1, cohort.size).take(places, axis=0)
    # Ranks that have run out of data, as under DDP's join, only wait. Those that still train are not late.
    tables *= (((steppers == 0) | (steppers > cohort.size // 2)) / seconds)[..., None]
    staged = view.pipeline_of[view.job.member_table.rank[view.job.communicator_table.first[communicators]]] >= 0
    computing = np.maximum(lower_medians(tables[:, :FEWEST_STRETCHES, 0])[:, 0], _LEAST_COMPUTING)
    return tables, seconds, np.where(staged, computing, 1)
