"""The simulated ranks' collective calls and their rolling hash. All communicators of a group make the same calls."""

from typing import NamedTuple

import numpy as np

from ccld_probe.agent.ring.layout import MAGIC
from ccld_proto.tables import Rows

from ..timing.layout import Array
from .groups import USED
from .programs import Call, Programs

# How many hashes are kept for each group. A real agent keeps fewer for all groups together.
CALLS_KEPT = 1 << 16
_WORD = 2**64 - 1


class OddCall(NamedTuple):
    """An injected mismatch: the call that one rank makes in place of the call that the other members make."""

    rank: int
    group: int
    number: int
    call: Call


def hash_term(call: Call, number: Array) -> Array:
    """Return one call's term of the rolling hash, as in native/operations.c. Takes integers or uint64 arrays."""
    term = MAGIC
    for word in (number, (call.peer & 0xFFFFFFFF) << 16 | call.dtype << 8 | call.function, call.bytes):
        term = (term ^ word) * 0x9E3779B97F4A7C15 & _WORD
        term ^= term >> 32
    return term


class Calls:
    def __init__(self, programs: Programs) -> None:
        self.odd: OddCall | None = None
        # The first stage is in every group.
        first = slice(int(programs.firsts[0, -1]))
        each = [programs.operations[first].compress(programs.counters[first] == group) for group in range(USED)]
        self.each_step = np.array([len(rows) for rows in each])
        self._rows, self._firsts = np.concatenate(each), self.each_step.cumsum() - self.each_step
        self._moved = np.concatenate([rows["bytes"].astype(np.int64).cumsum() for rows in each])
        self.bytes_per_step = np.array([int(rows["bytes"].sum()) for rows in each])
        self._hashes = np.zeros((USED, CALLS_KEPT), np.uint64)

    def add_step(self, step: int) -> None:
        groups, within = self._rows["communicator"].astype(np.intp) - 1, self._rows["sequence"].astype(np.int64)
        before = step * self.each_step[groups]
        sums = _terms(self._rows, before + within).cumsum()
        sums -= np.concatenate([np.zeros(1, np.uint64), sums])[self._firsts[groups]]
        self._hashes[groups, (before + within) % CALLS_KEPT] = sums + self._hashes[groups, before % CALLS_KEPT]

    def rows(self, ranks: Array, groups: Array, numbers: Array) -> Rows:
        """Return the calls with these ranks, groups and call numbers, as OPERATION rows."""
        rows = self._usual(groups, numbers)
        rows["call"], rows["sequence"], rows["hash"] = numbers, 0, self.hashes(ranks, groups, numbers)
        self.insert_odd_call(ranks, rows)
        return rows

    def insert_odd_call(self, ranks: Array, rows: Rows) -> None:
        """Overwrite the row of the mismatched call, if it is among `rows`."""
        if odd := self.odd:
            chosen = (ranks == odd.rank) & (rows["communicator"] == odd.group + 1) & (rows["call"] == odd.number)
            for name, value in odd.call._asdict().items():
                rows[name][chosen] = value

    def hashes(self, ranks: Array, groups: Array, numbers: Array) -> Array:
        hashes = self._hashes[groups, numbers % CALLS_KEPT]
        if odd := self.odd:
            number = np.array([odd.number])
            usual = _terms(self._usual(np.array([odd.group]), number), number)
            diverged = (ranks == odd.rank) & (groups == odd.group) & (numbers >= odd.number)
            hashes[diverged] += np.uint64(hash_term(odd.call, odd.number)) - usual
        return hashes

    def in_a_step(self, group: int) -> Rows:
        return self._rows[self._firsts[group] : self._firsts[group] + self.each_step[group]]

    def describe(self, group: int, number: int) -> tuple[int, int, int]:
        """Return a call's function and size, and the total bytes of its group's calls up to and including it."""
        step, within = divmod(number - 1, int(self.each_step[group]))
        place = self._firsts[group] + within
        row = self._rows[place]
        return int(row["function"]), int(row["bytes"]), int(step * self.bytes_per_step[group] + self._moved[place])

    def _usual(self, groups: Array, numbers: Array) -> Rows:
        return np.asarray(self._rows.take(self._firsts[groups] + (numbers - 1) % self.each_step[groups]))


def _terms(rows: Rows, numbers: Array) -> Array:
    return hash_term(Call._make(rows[name].astype(np.uint64) for name in Call._fields), numbers.astype(np.uint64))
