"""Finds where the members of a communicator made different calls, by comparing their rolling hashes.

A hash is a sum with one term for each call. So if it grows by the same amount on all members between two calls, the
calls between were equal. Each such range is judged alone, so an old mismatch does not hide a later one.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .columns import Column, Sorted, column, distinct
from .operations import Operation, Trait

_MAX_DIVERGENCES = 4
_MAX_FIRST_SEEN = 1024  # in one communicator
_CALL_BITS = 40
_CALL_MASK = (1 << _CALL_BITS) - 1
_ODD = 0x2545F4914F6CDD1D


class Call(NamedTuple):
    """The parts of a call that members must agree on, in the order in which a difference is reported."""

    function: str
    dtype: str
    bytes: int | None
    root: int


def agreed_part(operation: Operation) -> Call:
    uneven = Trait.UNEVEN in operation.traits
    return Call(operation.function, operation.dtype, None if uneven else operation.bytes, operation.peer)


@dataclass(eq=False)
class Divergence:
    """A range of calls in which a communicator's members disagreed."""

    after: int  # the first different call comes after this one, and is `last` at the latest
    last: int
    sides: list[list[int]]  # groups of local ranks that made the same calls; the first of each is asked for them
    found_at: float
    latest: int  # the end of the last range in which these sides differed
    unanswered: set[int] = field(default_factory=set)
    first: tuple[int, list[Call]] | None = None  # the first call known to differ, as each side made it
    _calls: dict[int, dict[int, Call]] = field(default_factory=dict)

    def learn(self, local_rank: int, operations: Iterable[Operation], *, answer: bool) -> None:
        """Record the calls of one side's representative, and find the first call on which the sides differ.

        `answer` means that this member will send no more.
        """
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
        """Whether this is a false alarm: all calls are known and equal. Two threads that call at once can cause one."""
        whole = all(len(self._calls.get(side[0], ())) == self.last - self.after for side in self.sides)
        return whole and self.first is None


def diverge(divergences: list[Divergence], after: int, last: int, grown: Column, now: float) -> Divergence | None:
    """Record that members' hashes grew by different amounts between two calls. Return the divergence if it is new."""
    by_difference = defaultdict(list)
    for member, difference in enumerate(grown.tolist()):
        by_difference[difference].append(member)
    sides = list(by_difference.values())
    divergences[:] = [divergence for divergence in divergences if not divergence.void]
    for divergence in divergences:
        if divergence.sides == sides:
            divergence.latest = last
            return None
    if len(divergences) >= _MAX_DIVERGENCES:
        return None
    divergences.append(Divergence(after, last, sides, now, last, {side[0] for side in sides}))
    return divergences[-1]


class FirstSeen(Sorted):
    """A digest of each call as its first member reported it, for calls whose hashes cannot be compared yet."""

    _digest = column(np.int64)

    def __init__(self) -> None:
        super().__init__()
        self._new: list[Column] = []  # keys and digests

    def add(self, communicators: Column, calls: Column) -> None:
        """Queue reported calls, each with its communicator's row, until `contested` compares them."""
        digests = np.where(calls["flags"] & int(Trait.UNEVEN), -1, calls["bytes"]) * _ODD + calls["peer"]
        digests = digests * _ODD + (calls["function"].astype(np.int64) << 8 | calls["dtype"])
        self._new.append(np.array([communicators.astype(np.int64) << _CALL_BITS | calls["call"] & _CALL_MASK, digests]))

    def contested(self, compared: Column) -> tuple[Column, Column]:
        """Return the communicators and numbers of the queued calls that differ from their first report.

        `compared` has each communicator's last call whose hash all members have reported.
        """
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
        self.remove((self.key & _CALL_MASK <= compared[communicators]) | (later > _MAX_FIRST_SEEN))
