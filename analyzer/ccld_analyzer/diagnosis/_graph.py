"""The wait-for graph: ranks point at the waits that hold them, and waits at the ranks that they lack.

A stopped job has a wait for every few ranks, so they are columns, and a rule asks for the few that it is about.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..state.columns import Column, Table, column, marked, picked
from ..state.job import Job
from ..state.ranks import Rank
from ._wait import Wait
from .connectivity import reached


class Waits(Table):
    """The columns are named for Wait's fields."""

    communicator = column(np.int32, -1)
    collective = column(bool, True)
    number = column(np.int64)  # its operation's sequence
    unknown = column(np.int64)
    certain = column(bool)
    may_be_early = column(bool)
    joining = column(bool)
    guessed = column(bool)
    waited_s = column(np.float64)
    # How many ranks hold it, how many of them it failed on, and how many it lacks.
    holders = column(np.int64)
    failures = column(np.int64)
    lacking = column(np.int64)
    from_anyone = column(bool)  # a receive


class Held(NamedTuple):
    """A row for each rank that holds a wait, in the order of the waits."""

    wait: Column
    rank: Column
    blocked: Column  # it surely cannot go on until the wait ends
    failed: Column


class Lacked(NamedTuple):
    """A row for each rank that a wait lacks, in the order of the waits."""

    wait: Column
    rank: Column
    halted: Column  # and not absent
    queued: Column  # it has submitted the operation to its GPU


class Graph:
    """Ranks are by their rows in the job. After those come strangers, which have no ring."""

    def __init__(self, job: Job) -> None:
        self.job, self.waits, self.ranks = job, Waits(), job.rank_table.views
        rows, flags = np.empty(0, int), np.empty(0, bool)
        self.held, self.lacked = Held(rows, rows, flags, flags), Lacked(rows, rows, flags, flags)
        self.describe: Callable[[int], Wait]  # all that is not in the columns
        self._made: dict[int, Wait] = {}
        self._strangers: dict[Rank, int] = {}
        self._by_rank: dict[type, tuple[Column, Column]] = {}

    def row(self, rank: Rank) -> int:
        """Or -1."""
        return rank.row if rank.table is self.job.rank_table else self._strangers.get(rank, -1)

    def rows(self, ranks: Iterable[Rank]) -> Column:
        rows = np.fromiter(map(self.row, ranks), np.intp)
        return np.asarray(rows[rows >= 0])

    def ranks_at(self, rows: Column) -> list[Rank]:
        return picked(self.ranks, rows)

    def by_rank(self, values: Column, of_strangers: object) -> Column:
        """One of the job's columns, made long enough for the strangers."""
        return np.append(values, np.full(len(self._strangers), of_strangers, values.dtype))

    def wait(self, row: int) -> Wait:
        if row not in self._made:
            wait = self._made[row] = self.describe(row)
            held, lacked = (slice(*edges.wait.searchsorted((row, row + 1))) for edges in (self.held, self.lacked))
            holders, lacking, halted = self.held.rank[held], self.lacked.rank[lacked], self.lacked.halted[lacked]
            wait.holders, wait.failed_on = self.ranks_at(holders), self.ranks_at(holders[self.held.failed[held]])
            wait.absent, wait.halted = self.ranks_at(lacking[~halted]), self.ranks_at(lacking[halted])
            for name in ("unknown", "certain", "may_be_early", "joining", "guessed", "waited_s"):
                setattr(wait, name, getattr(self.waits, name).item(row))
            wait.row = row
        return self._made[row]

    def anchor(self, row: int) -> str:
        return (self._made.get(row) or self.describe(row)).anchor

    def select(self, rows: Column) -> list[Wait]:
        """By their rows, or by a mask."""
        return list(map(self.wait, (np.flatnonzero(rows) if rows.dtype == bool else rows).tolist()))

    def holding(self, rank: Rank) -> Column:
        """The rows of the waits that hold it."""
        return self._waits_of(self.held, rank)

    def lacking(self, rank: Rank) -> Column:
        return self._waits_of(self.lacked, rank)

    def waits_lacking(self, ranks: Column) -> Column:
        """By wait, from a mask by rank."""
        return marked(self.lacked.wait[ranks[self.lacked.rank]], len(self.waits))

    def waits_holding(self, ranks: Column) -> Column:
        return marked(self.held.wait[ranks[self.held.rank]], len(self.waits))

    @property
    def holders(self) -> Column:
        """By rank."""
        return marked(self.held.rank, len(self.ranks))

    @property
    def edges(self) -> tuple[Column, Column]:
        """Starts and ends, first of `held` and then of `lacked`. Waits are numbered after the ranks."""
        first = len(self.ranks)
        return np.append(self.held.rank, self.lacked.wait + first), np.append(self.held.wait + first, self.lacked.rank)

    def behind(self, waits: Column) -> Column:
        """By rank: whether it waits for these, however indirectly."""
        if not len(waits):
            return np.zeros(len(self.ranks), bool)
        starts, ends = self.edges
        return reached(len(self.ranks) + len(self.waits), ends, starts, waits + len(self.ranks))[: len(self.ranks)]

    def add(self, waits: Sequence[Wait], *, blocked: bool) -> None:
        """Add waits that no unfinished operation shows."""
        first, table = self.waits.extend(len(waits)), self.waits
        for row, wait in enumerate(waits, first):
            wait.row, self._made[row], table.unknown[row] = row, wait, wait.unknown
            table.joining[row], table.guessed[row] = wait.joining, wait.guessed
            table.communicator[row] = wait.communicator.row if wait.communicator else -1
            table.waited_s[row] = wait.waited_s
        rows, ranks = self._edges([(wait.row, wait.holders) for wait in waits])
        added = Held(rows, ranks, np.full(len(rows), blocked), np.zeros(len(rows), bool))
        self.held = Held._make(map(np.append, self.held, added))
        self.lack([(wait.row, wait.absent) for wait in waits])
        for wait in waits:
            wait.waited_s = table.waited_s.item(wait.row)

    def lack(self, absences: Sequence[tuple[int, list[Rank]]]) -> None:
        rows, ranks = self._edges(absences)
        lacked = Lacked._make(map(np.append, self.lacked, (rows, ranks, *np.zeros((2, len(rows)), bool))))
        order = lacked.wait.argsort(kind="stable")
        self.lacked = Lacked._make(part[order] for part in lacked)
        self.count()

    def count(self) -> None:
        """Brings the columns that follow from the edges up to date."""
        table, held, ranks = self.waits, self.held, self.job.rank_table
        table.holders[:] = np.bincount(held.wait, minlength=len(table))
        table.failures[:] = np.bincount(held.wait[held.failed], minlength=len(table))
        table.lacking[:] = np.bincount(self.lacked.wait, minlength=len(table))
        np.maximum.at(table.waited_s, held.wait, np.where(ranks.dead, 0.0, ranks.quiet_s)[held.rank])
        self._by_rank = {}

    def longest_wait_for(self) -> Column:
        """By rank: the longest of the waits that lack it."""
        longest_s = np.full(len(self.ranks), -math.inf)
        np.maximum.at(longest_s, self.lacked.rank, self.waits.waited_s[self.lacked.wait])
        return longest_s

    def _edges(self, ranks_by_wait: Sequence[tuple[int, list[Rank]]]) -> tuple[Column, Column]:
        ranks = [rank for _, ranks in ranks_by_wait for rank in ranks]
        if strangers := list(dict.fromkeys(rank for rank in ranks if self.row(rank) < 0)):
            self._strangers |= {rank: row for row, rank in enumerate(strangers, len(self.ranks))}
            self.ranks = self.ranks + strangers
        rows = np.array([row for row, _ in ranks_by_wait], np.intp)
        return np.repeat(rows, [len(ranks) for _, ranks in ranks_by_wait]), self.rows(ranks)

    def _waits_of(self, edges: Held | Lacked, rank: Rank) -> Column:
        if type(edges) not in self._by_rank:
            order = edges.rank.argsort(kind="stable")
            self._by_rank[type(edges)] = (
                edges.rank[order].searchsorted(np.arange(len(self.ranks) + 1)),
                edges.wait[order],
            )
        (bounds, waits), row = self._by_rank[type(edges)], self.row(rank)
        return waits[bounds[row] : bounds[row + 1]] if row >= 0 else waits[:0]
