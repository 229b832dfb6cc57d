"""Sums of how a job has recently spent its time, by rank and by kind of operation, for the time report."""

import math
from typing import NamedTuple

import numpy as np

from .columns import Column, Sorted, Table, column, distinct
from .points import IncompletePoints

# The sums are kept in a ring of pages. A new page starts when a period arrives and the current page is this old, so a
# long step or a hang does not empty the ring.
PAGES, PAGE_S = 6, 5.0
# A kind's code has the function in its high bits, and the size in its low bits.
KIND_BITS, SIZE_BITS = 16, 8
_MAX_KINDS = 1 << 17
_UNMATCHED_SAMPLES = 256


class RankSums(NamedTuple):
    clock_s: Column
    idle_s: Column  # with no operation running
    hidden_s: Column  # with an operation running while the rank computed
    unseen_s: Column  # the part of `clock_s` in which such overlap could not be seen
    steps: Column

    @property
    def waited_s(self) -> Column:
        """The time spent in operations with no computation running beside them."""
        return np.asarray(self.clock_s - self.idle_s - self.hidden_s)


class KindSums(NamedTuple):
    """Sums over all members for one kind of operation: one function and size, in one communicator."""

    operations: Column
    bytes: Column
    duration_s: Column
    exposed_s: Column  # the part of `duration_s` in which the rank waited
    chained: Column  # operations with no computation since the call before
    chained_s: Column  # their part of `exposed_s`
    launch_s: Column  # the time between those calls
    # For the operations that all members sampled: their count, and the sums of the shortest duration and the shortest
    # wait on any member.
    samples: Column
    least_s: Column
    least_exposed_s: Column
    durations: Column  # how many samples `least_s` covers; some have only a wait


TOTALS = KindSums._fields.index("samples")


class _Ranks(Table):
    ended_ns = column(np.int64)  # when the rank's last period ended
    sums = column(np.float64, shape=(PAGES, len(RankSums._fields)))


class _Kinds(Sorted):
    """The sums for each kind, keyed by the communicator's row (high bits) and the kind's code (low bits)."""

    sums = column(np.float64, shape=(PAGES, len(KindSums._fields)))


class Accounts:
    def __init__(self) -> None:
        self._ranks, self._kinds = _Ranks(), _Kinds()
        self.samples = IncompletePoints(_UNMATCHED_SAMPLES)
        self.stepping = False
        self.received_at = -math.inf
        self.not_computing_s = 0.0
        self._turned_at: list[float] = []  # oldest first
        self._page = 0

    @property
    def pages(self) -> int:
        return len(self._turned_at)

    def begun_at(self, pages: int) -> float:
        """Return the start of the time that the last `pages` pages cover. A page holds about 5 s of sums."""
        return self._turned_at[-min(pages, self.pages)]

    def are_new(self, ranks: Column, starts_ns: Column, ends_ns: Column) -> Column:
        """Return a mask of the periods that follow their rank's last one. Two agents on one ring send duplicates."""
        if (more := int(ranks.max()) + 1 - len(self._ranks)) > 0:
            self._ranks.extend(more)
        ended_ns = self._ranks.ended_ns[ranks]
        # A period that ended over 5 minutes before the last one is by a different clock, so it is new too.
        follows = (starts_ns >= ended_ns - (ends_ns - starts_ns) // 2) | (ended_ns - ends_ns > 3e11)
        new = (ends_ns > starts_ns) & follows
        self._ranks.ended_ns[ranks[new]] = ends_ns[new]
        return np.asarray(new)

    def add_periods(self, ranks: Column, sums: RankSums, now: float, *, stepping: bool) -> None:
        if stepping and not self.stepping:  # everything before the first step was start-up
            self.stepping, self._turned_at = True, []
            self._ranks.sums[:], self._kinds.sums[:] = 0, 0
        if not self._turned_at or now - self._turned_at[-1] >= PAGE_S:
            self._page, self._turned_at = (self._page + 1) % PAGES, [*self._turned_at, now][-PAGES:]
            self._ranks.sums[:, self._page], self._kinds.sums[:, self._page] = 0, 0
            self._kinds.remove(self._kinds.sums[..., 0].sum(axis=1) == 0)
        self._ranks.sums[ranks, self._page] += np.array(sums).T
        self.received_at = now
        self.not_computing_s += float(sums.waited_s.sum())

    def add_totals(self, communicators: Column, kinds: Column, totals: Column) -> None:
        """Add operations' totals. `totals` has one row for each of the first TOTALS fields of KindSums."""
        keys = communicators.astype(np.int64) << KIND_BITS | kinds
        if len(new := distinct(keys[self._kinds.find(keys) < 0])[: _MAX_KINDS - len(self._kinds)]):
            self._kinds.insert(new)
        self._add(keys, totals, 0)
        self.not_computing_s += float(totals[KindSums._fields.index("launch_s")].sum())

    def add_least(self, communicators: Column, kinds: Column, least_s: Column, least_exposed_s: Column) -> None:
        keys = communicators.astype(np.int64) << KIND_BITS | kinds
        self._add(keys, np.array([np.ones(len(keys)), least_s, least_exposed_s, least_s > 0]), TOTALS)

    def _add(self, keys: Column, values: Column, first_field: int) -> None:
        places = self._kinds.find(keys) + 1
        for field, own in enumerate(values, first_field):
            self._kinds.sums[:, self._page, field] += np.bincount(places, own, len(self._kinds) + 1)[1:]

    def forget(self, communicators: Column) -> None:
        self.samples.forget(communicators)
        self._kinds.remove(np.isin(self._kinds.key >> KIND_BITS, communicators))

    def burst_s(self) -> float:
        """Return the seconds of one-off waiting: each rank's waiting in its worst 5 s, above its usual rate."""
        sums = RankSums._make(self._ranks.sums.transpose(2, 0, 1))
        waited_s = sums.waited_s
        worst = np.arange(len(waited_s)), waited_s.argmax(axis=1)
        others_s = sums.clock_s.sum(axis=1) - sums.clock_s[worst]
        usual = (waited_s.sum(axis=1) - waited_s[worst]) / np.maximum(others_s, 1e-9)
        return float((waited_s[worst] - usual * sums.clock_s[worst])[others_s >= 2 * PAGE_S].sum())

    def by_page(self) -> list[RankSums]:
        return [RankSums._make(self._ranks.sums[:, page].T) for page in range(PAGES)]

    def read(self, ranks: int, pages: range = range(PAGES)) -> tuple[RankSums, Column, KindSums]:
        """Return the sums by rank's row, the keys of the kinds, and the sums by kind. Page 0 is the newest."""
        places = [(self._page - back) % PAGES for back in pages]
        by_rank = np.zeros((ranks, len(RankSums._fields)))
        by_rank[: len(self._ranks)] = sum(self._ranks.sums[:, place] for place in places)
        by_kind = np.asarray(sum(self._kinds.sums[:, place] for place in places))
        used = by_kind[:, 0] > 0
        return RankSums._make(by_rank.T), self._kinds.key[used], KindSums._make(by_kind[used].T)
