"""Where a job's time has gone: lately, by rank and by kind of operation, and in all. Every sum is over members."""

import math
from typing import NamedTuple

import numpy as np

from .columns import Column, Sorted, Table, column, distinct
from .points import IncompletePoints

# A page is turned when a period comes and it is this old, so that neither a long step nor a hang empties them.
PAGES, PAGE_S = 6, 5.0
# A kind's code is its function's, and below that its size.
KIND_BITS, SIZE_BITS = 16, 8
_MOST_KINDS = 1 << 17
_AWAITED_SAMPLES = 256


class RankSums(NamedTuple):
    clock_s: Column
    idle_s: Column  # with no operation running
    hidden_s: Column  # with one running while the rank computed
    unseen_s: Column  # the part of `clock_s` in which that could not be seen
    steps: Column

    @property
    def waited_s(self) -> Column:
        """In operations, with no computation beside them."""
        return np.asarray(self.clock_s - self.idle_s - self.hidden_s)


class KindSums(NamedTuple):
    operations: Column
    bytes: Column
    duration_s: Column
    exposed_s: Column  # of that, with the rank waiting
    chained: Column  # operations with no computation since the call before
    chained_s: Column  # their part of `exposed_s`
    launch_s: Column  # between those calls
    # Once for each operation that all members have sampled: the least time that any was in it, and waited in it.
    samples: Column
    least_s: Column
    least_exposed_s: Column
    durations: Column  # the samples that `least_s` has. Of an asynchronous operation only the wait may be known.


TOTALS = KindSums._fields.index("samples")


class _Ranks(Table):
    ended_ns = column(np.int64)  # its last period
    sums = column(np.float64, shape=(PAGES, len(RankSums._fields)))


class _Kinds(Sorted):
    """Keyed by the communicator's row, and below that by the kind's code."""

    sums = column(np.float64, shape=(PAGES, len(KindSums._fields)))


class Accounts:
    def __init__(self) -> None:
        self._ranks, self._kinds = _Ranks(), _Kinds()
        self.samples = IncompletePoints(_AWAITED_SAMPLES)
        self.stepping = False
        self.received_at = -math.inf
        self.not_computing_s = 0.0
        self._turned_at: list[float] = []  # oldest first
        self._page = 0

    @property
    def pages(self) -> int:
        return len(self._turned_at)

    def begun_at(self, pages: int) -> float:
        """The last so many."""
        return self._turned_at[-min(pages, self.pages)]

    def are_new(self, ranks: Column, starts_ns: Column, ends_ns: Column) -> Column:
        """Whether each of these periods follows its rank's last. Two agents may read one ring."""
        if (more := int(ranks.max()) + 1 - len(self._ranks)) > 0:
            self._ranks.extend(more)
        ended_ns = self._ranks.ended_ns[ranks]
        # One from long before is by another clock.
        new = (ends_ns > starts_ns) & (
            (starts_ns >= ended_ns - (ends_ns - starts_ns) // 2) | (ended_ns - ends_ns > 3e11)
        )
        self._ranks.ended_ns[ranks[new]] = ends_ns[new]
        return np.asarray(new)

    def add_periods(self, ranks: Column, sums: RankSums, now: float, *, stepping: bool) -> None:
        if stepping and not self.stepping:  # all that came before was its start-up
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
        """`totals` has a row for each of the first fields of KindSums."""
        keys = communicators.astype(np.int64) << KIND_BITS | kinds
        if len(new := distinct(keys[self._kinds.find(keys) < 0])[: _MOST_KINDS - len(self._kinds)]):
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
        """By how long ranks waited more in their worst page than at the rate of their others."""
        sums = RankSums._make(self._ranks.sums.transpose(2, 0, 1))
        waited_s = sums.waited_s
        worst = np.arange(len(waited_s)), waited_s.argmax(axis=1)
        others_s = sums.clock_s.sum(axis=1) - sums.clock_s[worst]
        usual = (waited_s.sum(axis=1) - waited_s[worst]) / np.maximum(others_s, 1e-9)
        return float((waited_s[worst] - usual * sums.clock_s[worst])[others_s >= 2 * PAGE_S].sum())

    def read(self, ranks: int, pages: range = range(PAGES)) -> tuple[RankSums, Column, KindSums]:
        """By rank's row; and the keys of the kinds, with their sums. Pages count back from the newest."""
        places = [(self._page - back) % PAGES for back in pages]
        by_rank = np.zeros((ranks, len(RankSums._fields)))
        by_rank[: len(self._ranks)] = sum(self._ranks.sums[:, place] for place in places)
        by_kind = np.asarray(sum(self._kinds.sums[:, place] for place in places))
        used = by_kind[:, 0] > 0
        return RankSums._make(by_rank.T), self._kinds.key[used], KindSums._make(by_kind[used].T)
