"""Screens all communicators at once for members that may be late, so that only a few need the full test."""

from collections.abc import Iterator

import numpy as np

from ....state.columns import Column
from ....state.history import MAX_WINDOWS
from ....state.ranks import Communicator
from .excess import MAX_TESTED_WINDOWS, Candidate, screen
from .statistics import MIN_WINDOWS, Shares, lower_medians, worst
from .view import Histories, View

# A pipeline stage computes for only a share of each step. The minimum cost is scaled by that share, or by this.
_MIN_COMPUTING = 0.3
# New members to test in one review. This covers one host's ranks, in two communicators each.
_MAX_TESTED = 16
_SHARES_AT_ONCE = 1 << 19  # few enough to stay in the processor's cache


def find_candidates(view: View, skipped: Column) -> tuple[dict[Communicator, list[Candidate]], Column]:
    """Return the candidates to test, and the ranks of all other candidates. Ranks in `skipped` are never tested."""
    if not (parts := [part for histories in view.histories(view.comparable) for part in _screened(view, histories)]):
        return {}, np.empty(0, np.intp)
    table, found = view.job.communicator_table, np.concatenate(parts)
    ranks = view.job.member_table.rank[table.first[found["table"]] + found["column"]]
    chosen = worth_testing(view, ranks, found["margin"], skipped)
    tested: dict[Communicator, list[Candidate]] = {}
    for candidate in map(Candidate._make, found[chosen].tolist()):
        tested.setdefault(table.views[candidate.table], []).append(candidate)
    return tested, ranks[~chosen]


def worth_testing(view: View, ranks: Column, margins: Shares, skipped: Column) -> Column:
    """Return a mask of the candidates to test: the ranks that are known to be late, and the worst of the rest."""
    chosen = view.known_late[ranks]
    chosen[worst(np.where(chosen | skipped[ranks], -1, margins), _MAX_TESTED)] = True
    chosen &= ~skipped[ranks]
    return chosen


def idle_table(view: View, communicator: Communicator) -> tuple[Shares, Shares, float]:
    """Return the members' shares of each window outside operations, the windows' seconds, and the cost's scale."""
    history = communicator.history
    histories = Histories(history.cohort, np.array([communicator.row]), np.array([history.row]))
    (table,), (seconds,), (scale,) = _idle_tables(view, histories, MAX_WINDOWS)
    return table[::-1], seconds[::-1], float(scale)


def _screened(view: View, histories: Histories) -> Iterator[Column]:
    """Yield rows of Candidate, in which `table` is a communicator's row."""
    step = max(_SHARES_AT_ONCE // MAX_TESTED_WINDOWS // histories.cohort.size, 1)
    for first in range(0, len(histories.rows), step):
        part = histories.part(slice(first, first + step))
        tables, seconds, scales = _idle_tables(view, part, MAX_TESTED_WINDOWS)
        if len(found := screen(tables, seconds, view.lengths[part.communicators], scales)):
            found["table"] = part.communicators[found["table"]]
            yield found


def _idle_tables(view: View, histories: Histories, limit: int) -> tuple[Shares, Shares, Shares]:
    cohort, communicators, rows = histories
    places = cohort.recent(rows, min(limit, view.lengths[communicators].max()))
    seconds, steppers = np.maximum(cohort.seconds.take(places), 1e-6), cohort.steppers.take(places)
    tables = cohort.idle.reshape(-1, cohort.size).take(places, axis=0)
    # Under DDP's join, ranks with no data left only wait. The ranks that still train are not late.
    tables *= (((steppers == 0) | (steppers > cohort.size // 2)) / seconds)[..., None]
    staged = view.pipeline_of[view.job.member_table.rank[view.job.communicator_table.first[communicators]]] >= 0
    computing = np.maximum(lower_medians(tables[:, :MIN_WINDOWS, 0])[:, 0], _MIN_COMPUTING)
    return tables, seconds, np.where(staged, computing, 1)
