"""The wait-for graph. A rank points at the waits that it is in, and a wait at the ranks that are missing from it.

A wait is one unfinished operation. The ranks in it are its holders, and it lacks the missing ones. A stopped job has a
wait for every few ranks, so waits are stored as columns, and a `Wait` object is made only when a rule asks for it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ....state.columns import Column, Table, column, marked, picked
from ....state.job import Job
from ....state.operations import Operation
from ....state.ranks import Communicator, Rank
from ...connectivity import reached


@dataclass(eq=False)
class Wait:
    """One unfinished operation, or one group's creation, shared by the ranks that are in it."""

    communicator: Communicator | None  # None while there is no communicator yet
    anchor: str
    name: str
    operation: Operation | None = None  # as its first holder made it
    holders: list[Rank] = field(default_factory=list)  # the ranks that are in it
    absent: list[Rank] = field(default_factory=list)  # members that have not reached it
    halted: list[Rank] = field(default_factory=list)  # members that were stopped, died or went silent inside it
    unknown: int = 0  # members of which nothing is known
    failed_on: list[Rank] = field(default_factory=list)
    joining: bool = False  # its holders are still connecting
    guessed: bool = False  # it is unknown which rank it waits for, and `absent` lists the candidates
    waited_s: float = 0.0  # by the agents' own reports, so that the analyzer's lag is never taken for a wait
    row: int = -1  # in its graph

    @property
    def title(self) -> str:
        return f"{self.name} of {self.communicator.label}" if self.communicator else self.name

    @property
    def collective(self) -> bool:
        return self.operation is None or self.operation.collective


class Waits(Table):
    """A row for each wait in the graph. A column means the same as the field of `Wait` with its name."""

    communicator = column(np.int32, -1)
    collective = column(bool, True)
    number = column(np.int64)  # its operation's sequence
    unknown = column(np.int64)
    certain = column(bool)  # it was seen to be running or to fail, and was not just called
    may_be_early = column(bool)  # ranks post such an operation ahead of their peers, and go on without waiting
    joining = column(bool)
    guessed = column(bool)
    waited_s = column(np.float64)
    # How many ranks are in it, how many of them it failed on, and how many are missing from it.
    holders = column(np.int64)
    failures = column(np.int64)
    lacking = column(np.int64)
    from_anyone = column(bool)  # a receive from any rank


class Held(NamedTuple):
    """The graph's edges from each rank to the waits that it is in, sorted by wait."""

    wait: Column
    rank: Column
    blocked: Column  # the rank surely cannot go on until the wait ends
    failed: Column


class Lacked(NamedTuple):
    """The graph's edges from each wait to the ranks that are missing from it, sorted by wait."""

    wait: Column
    rank: Column
    halted: Column  # the rank entered the operation, and then was stopped, died or went silent
    queued: Column  # the rank has submitted the operation to its GPU


class Graph:
    """A job's wait-for graph. Ranks have the same rows as in the job, followed by any ranks that have no ring yet."""

    def __init__(self, job: Job) -> None:
        self.job, self.waits, self.ranks = job, Waits(), job.rank_table.views
        rows, flags = np.empty(0, int), np.empty(0, bool)
        self.held, self.lacked = Held(rows, rows, flags, flags), Lacked(rows, rows, flags, flags)
        self.describe: Callable[[int], Wait]  # makes a Wait with the fields that are not in the columns
        self._made: dict[int, Wait] = {}
        self._ringless: dict[Rank, int] = {}
        self._by_rank: dict[type, tuple[Column, Column]] = {}

    def row(self, rank: Rank) -> int:
        """Return a rank's row in the graph, or -1 if it has none."""
        return rank.row if rank.table is self.job.rank_table else self._ringless.get(rank, -1)

    def rows(self, ranks: Iterable[Rank]) -> Column:
        rows = np.fromiter(map(self.row, ranks), np.intp)
        return np.asarray(rows[rows >= 0])

    def ranks_at(self, rows: Column) -> list[Rank]:
        return picked(self.ranks, rows)

    def by_rank(self, values: Column, of_ringless: object) -> Column:
        """Extend a column of the job's ranks with `of_ringless` for each rank that has no ring."""
        return np.append(values, np.full(len(self._ringless), of_ringless, values.dtype))

    def wait(self, row: int) -> Wait:
        if row not in self._made:
            wait = self._made[row] = self.describe(row)
            held, lacked = (slice(*edges.wait.searchsorted((row, row + 1))) for edges in (self.held, self.lacked))
            holders, lacking, halted = self.held.rank[held], self.lacked.rank[lacked], self.lacked.halted[lacked]
            wait.holders, wait.failed_on = self.ranks_at(holders), self.ranks_at(holders[self.held.failed[held]])
            wait.absent, wait.halted = self.ranks_at(lacking[~halted]), self.ranks_at(lacking[halted])
            for name in ("unknown", "joining", "guessed", "waited_s"):
                setattr(wait, name, getattr(self.waits, name).item(row))
            wait.row = row
        return self._made[row]

    def anchor(self, row: int) -> str:
        return (self._made.get(row) or self.describe(row)).anchor

    def select(self, rows: Column) -> list[Wait]:
        """Return the waits at these rows, or in this mask."""
        return list(map(self.wait, (np.flatnonzero(rows) if rows.dtype == bool else rows).tolist()))

    def holding(self, rank: Rank) -> Column:
        """Return the rows of the waits that a rank is in."""
        return self._waits_of(self.held, rank)

    def lacking(self, rank: Rank) -> Column:
        """Return the rows of the waits that a rank is missing from."""
        return self._waits_of(self.lacked, rank)

    def waits_lacking(self, ranks: Column) -> Column:
        """Return a mask of the waits that lack any rank in this mask."""
        return marked(self.lacked.wait[ranks[self.lacked.rank]], len(self.waits))

    def waits_holding(self, ranks: Column) -> Column:
        """Return a mask of the waits that any rank in this mask is in."""
        return marked(self.held.wait[ranks[self.held.rank]], len(self.waits))

    def ranks_in(self, waits: Column) -> Column:
        """Return a mask of the ranks that are in any wait of this mask."""
        return marked(self.held.rank[waits[self.held.wait]], len(self.ranks))

    def ranks_missing_from(self, waits: Column) -> Column:
        return marked(self.lacked.rank[waits[self.lacked.wait]], len(self.ranks))

    @property
    def holders(self) -> Column:
        """Return a mask of the ranks that are in any wait."""
        return marked(self.held.rank, len(self.ranks))

    @property
    def all_entered(self) -> Column:
        """Return a mask of the operations that every member is seen to have entered, unless they failed on all."""
        waits = self.waits
        alive = waits.failures < waits.holders
        return np.asarray(waits.certain & alive & (waits.lacking == 0) & (waits.unknown == 0) & ~waits.guessed)

    @property
    def edges(self) -> tuple[Column, Column]:
        """Return the starts and ends of the edges in `held`, then `lacked`. Waits are numbered after the ranks."""
        first = len(self.ranks)
        return np.append(self.held.rank, self.lacked.wait + first), np.append(self.held.wait + first, self.lacked.rank)

    def behind(self, waits: Column) -> Column:
        """Return a mask of the ranks that are in these waits, or that wait for them indirectly."""
        if not len(waits):
            return np.zeros(len(self.ranks), bool)
        starts, ends = self.edges
        return reached(len(self.ranks) + len(self.waits), ends, starts, waits + len(self.ranks))[: len(self.ranks)]

    def add(self, waits: Sequence[Wait], *, blocked: bool) -> None:
        """Add waits that are inferred, such as a group's creation, and that no reported operation stands for."""
        first, table = self.waits.extend(len(waits)), self.waits
        for row, wait in enumerate(waits, first):
            wait.row, self._made[row], table.unknown[row] = row, wait, wait.unknown
            table.joining[row], table.guessed[row] = wait.joining, wait.guessed
            table.communicator[row] = wait.communicator.row if wait.communicator else -1
            table.waited_s[row] = wait.waited_s
        rows, ranks = self._edges([(wait.row, wait.holders) for wait in waits])
        added = Held(rows, ranks, np.full(len(rows), blocked), np.zeros(len(rows), bool))
        self.held = Held._make(map(np.append, self.held, added))
        self.add_missing([(wait.row, wait.absent) for wait in waits])
        for wait in waits:
            wait.waited_s = table.waited_s.item(wait.row)

    def add_missing(self, absences: Sequence[tuple[int, list[Rank]]]) -> None:
        rows, ranks = self._edges(absences)
        lacked = Lacked._make(map(np.append, self.lacked, (rows, ranks, *np.zeros((2, len(rows)), bool))))
        order = lacked.wait.argsort(kind="stable")
        self.lacked = Lacked._make(part[order] for part in lacked)
        self.count()

    def count(self) -> None:
        """Update the columns of the waits that are computed from the edges."""
        table, held, ranks = self.waits, self.held, self.job.rank_table
        table.holders[:] = np.bincount(held.wait, minlength=len(table))
        table.failures[:] = np.bincount(held.wait[held.failed], minlength=len(table))
        table.lacking[:] = np.bincount(self.lacked.wait, minlength=len(table))
        np.maximum.at(table.waited_s, held.wait, np.where(ranks.dead, 0.0, ranks.quiet_s)[held.rank])
        self._by_rank = {}

    def longest_wait_for(self) -> Column:
        """Return, by rank, the longest time that any wait has waited for it, or -inf."""
        longest_s = np.full(len(self.ranks), -math.inf)
        np.maximum.at(longest_s, self.lacked.rank, self.waits.waited_s[self.lacked.wait])
        return longest_s

    def _edges(self, ranks_by_wait: Sequence[tuple[int, list[Rank]]]) -> tuple[Column, Column]:
        ranks = [rank for _, ranks in ranks_by_wait for rank in ranks]
        if ringless := list(dict.fromkeys(rank for rank in ranks if self.row(rank) < 0)):
            self._ringless |= {rank: row for row, rank in enumerate(ringless, len(self.ranks))}
            self.ranks = self.ranks + ringless
        rows = np.array([row for row, _ in ranks_by_wait], np.intp)
        return np.repeat(rows, [len(ranks) for _, ranks in ranks_by_wait]), self.rows(ranks)

    def _waits_of(self, edges: Held | Lacked, rank: Rank) -> Column:
        if type(edges) not in self._by_rank:
            order = edges.rank.argsort(kind="stable")
            bounds = edges.rank[order].searchsorted(np.arange(len(self.ranks) + 1))
            self._by_rank[type(edges)] = bounds, edges.wait[order]
        (bounds, waits), row = self._by_rank[type(edges)], self.row(rank)
        return waits[bounds[row] : bounds[row + 1]] if row >= 0 else waits[:0]
