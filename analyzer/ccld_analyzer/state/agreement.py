"""Whether a communicator's members have made the same calls, by their rolling hashes.

A hash is a sum with one term for each call. So between two points that all members have reported, equal differences
mean equal calls, and each such stretch is judged by itself: an old slip does not hide a later one.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .columns import Column, Sorted, column, distinct
from .operations import Operation, Trait

_MOST_DIVERGENCES = 4
_MOST_FIRST_SEEN = 1024  # in one communicator
_CALL_BITS = 40
_CALL_MASK = (1 << _CALL_BITS) - 1
_ODD = 0x2545F4914F6CDD1D


class Call(NamedTuple):
    """What members must agree on, in the order in which a difference is reported."""

    function: str
    dtype: str
    bytes: int | None
    root: int


def agreed_part(operation: Operation) -> Call:
    uneven = Trait.UNEVEN in operation.traits
    return Call(operation.function, operation.dtype, None if uneven else operation.bytes, operation.peer)


@dataclass(eq=False)
class Divergence:
    after: int  # it begins after this call, and at `last` at the latest
    last: int
    sides: list[list[int]]  # local ranks. Those of one side made the same calls, so the first speaks for them.
    found_at: float
    latest: int  # the end of the last stretch in which these sides differed
    unanswered: set[int] = field(default_factory=set)
    first: tuple[int, list[Call]] | None = None  # the first call known to differ, as each side made it
    _calls: dict[int, dict[int, Call]] = field(default_factory=dict)

    def learn(self, local_rank: int, operations: Iterable[Operation], *, answer: bool) -> None:
        if local_rank not in self.unanswered:
            return
        calls = self._calls.setdefault(local_rank, {})
        calls.update((one.call, agreed_part(one)) for one in operations if self.after < one.call <= self.last)
        if answer or len(calls) == self.last - self.after:
            self.unanswered.remove(local_rank)
        by_side = [self._calls.get(side[0], {}) for side in self.sides]
        for number in sorted(set(by_side[0]).intersection(*by_side[1:])):
            if len({calls[number] for calls in by_side}) > 1:
                self.first = number, [calls[number] for calls in by_side]
                break

    @property
    def void(self) -> bool:
        """Every call is known, and none differs. Two threads that call at once can blur one point."""
        whole = all(len(self._calls.get(side[0], ())) == self.last - self.after for side in self.sides)
        return whole and self.first is None


def diverge(divergences: list[Divergence], after: int, last: int, grown: Column, now: float) -> Divergence | None:
    """Notes that members' hashes grew by different amounts between two points. Returns the divergence if it is new."""
    by_difference = defaultdict(list)
    for member, difference in enumerate(grown.tolist()):
        by_difference[difference].append(member)
    sides = list(by_difference.values())
    divergences[:] = [divergence for divergence in divergences if not divergence.void]
    for divergence in divergences:
        if divergence.sides == sides:
            divergence.latest = last
            return None
    if len(divergences) >= _MOST_DIVERGENCES:
        return None
    divergences.append(Divergence(after, last, sides, now, last, {side[0] for side in sides}))
    return divergences[-1]


class FirstSeen(Sorted):
    """For calls beyond a communicator's last point, a digest of how the first member to report each one made it."""

    _digest = column(np.int64)

    def __init__(self) -> None:
        super().__init__()
        self._new: list[Column] = []  # keys and digests

    def add(self, communicators: Column, calls: Column) -> None:
        """Takes rows of CALL."""
        digests = np.where(calls["flags"] & int(Trait.UNEVEN), -1, calls["bytes"]) * _ODD + calls["peer"]
        digests = digests * _ODD + (calls["function"].astype(np.int64) << 8 | calls["dtype"])
        self._new.append(np.array([communicators.astype(np.int64) << _CALL_BITS | calls["call"] & _CALL_MASK, digests]))

    def contested(self, compared: Column) -> tuple[Column, Column]:
        """The communicators and calls that have been added and differ from before. `compared` is by communicator."""
        keys, digests = np.concatenate([np.empty((2, 0), np.int64), *self._new], axis=1)
        if self._new:
            self._new, beyond = [], keys & _CALL_MASK > compared[keys >> _CALL_BITS]
            keys, digests = keys[beyond], digests[beyond]
            self._prune(compared)
            self.insert(distinct(keys[new := self.find(keys) < 0]))
            places = self.find(keys)
            self._digest[places[new]] = digests[new]
            keys = keys[self._digest[places] != digests]
        return keys >> _CALL_BITS, keys & _CALL_MASK

    def forget(self, communicators: Column) -> None:
        self.remove(np.isin(self.key >> _CALL_BITS, communicators))
        self._new = [rows[:, ~np.isin(rows[0] >> _CALL_BITS, communicators)] for rows in self._new]

    def _prune(self, compared: Column) -> None:
        communicators = self.key >> _CALL_BITS
        later = np.bincount(communicators).cumsum()[communicators] - np.arange(len(self))
        self.remove((self.key & _CALL_MASK <= compared[communicators]) | (later > _MOST_FIRST_SEEN))
