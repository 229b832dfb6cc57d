"""A communicator's recent past as stretches: runs of operations that all of its members have reported."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A stretch is at least this long, and in a job that steps an optimizer at least one step: within a step, uneven work
# looks just like a slow rank.
STRETCH_S = 0.5
MOST_STRETCHES = 128
# As many rows as an agent keeps while the analyzer is away.
_MOST_AWAITED = 256
_MOST_POINTS = 64
_MOST_KINDS = 256
# The usual time of a kind of operation is the least median of so many stretches, so a fault never becomes usual.
_RUN = 7
# In these every member sends its share and waits for all the others, so the last to come sees only the transfer.
_SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter")

# An operation's function, and its size to a quarter of an octave.
Kind = tuple[str, int]


class Timing(NamedTuple):
    """A member's totals as they stood when a collective completed. Only differences on one member mean anything."""

    clock_ns: int
    busy_ns: int  # inside this communicator's operations
    idle_ns: int  # the rank had no operation running
    bytes: int
    step: int
    duration_ns: int = 0  # of this collective alone; 0 where unknown


_CLOCK, _BUSY, _IDLE, _BYTES, _STEP, _DURATION = range(len(Timing._fields))
_UNITS = np.array([[1e-9], [1e-9], [1e-9], [1]])


class Point(NamedTuple):
    """A collective that every member has reported."""

    sequence: int
    function: str
    size: int
    heard_at: float
    timings: NDArray[np.uint64]  # a row for each member, with the columns of Timing


class Stretch(NamedTuple):
    first: int  # operation
    operations: int
    steps: int
    seconds: float
    ended_at: float
    # Time inside the operations of the member that waited least, taken afresh at each sampled operation.
    least_busy_s: float
    # What it would have saved if, between sampled operations, all members had computed for their mean.
    uneven_s: float
    # Over the sampled symmetric operations: the longest and the shortest time on any member, and the shortest as usual.
    longest_s: float
    shortest_s: float
    usual_s: float
    kind: Kind | None  # of the one that took longest


class History:
    def __init__(self, size: int) -> None:
        self.stretches: deque[Stretch] = deque(maxlen=MOST_STRETCHES)
        # By stretch, oldest first, and by local rank: seconds, and optimizer steps.
        self._tables = np.empty((4, 0, size), np.float32)
        self.elapsed, self.busy, self.idle, self.steps = self._tables
        self.usual_s: dict[Kind, float] = {}  # per byte
        self._size = size
        self._awaited: dict[int, dict[int, Timing]] = {}
        self._points: list[Point] = []
        self._runs: dict[Kind, list[float]] = {}

    def add(
        self, local_rank: int, sequence: int, timing: Timing, operation: tuple[str, int], now: float, stepping: bool
    ) -> None:
        if self._points and sequence <= self._points[-1].sequence:
            return
        reported = self._awaited.setdefault(sequence, {})
        reported[local_rank] = timing
        if len(reported) == self._size:
            self._awaited = {later: rows for later, rows in self._awaited.items() if later > sequence}
            timings = np.array([reported[member] for member in range(self._size)], np.uint64)
            self.add_point(Point(sequence, *operation, now, timings), stepping)
        elif len(self._awaited) > _MOST_AWAITED:
            del self._awaited[min(self._awaited)]

    def add_point(self, point: Point, stepping: bool) -> None:
        self._points.append(point)
        first, last = self._points[0].timings, point.timings
        long_enough = abs(last.item(0, _CLOCK) - first.item(0, _CLOCK)) >= STRETCH_S * 1e9
        # Of the members, only one may still be stepping.
        if long_enough and (not stepping or last[:, _STEP].tobytes() != first[:, _STEP].tobytes()):
            self._close(self._points)
            self._points = [point]
        if len(self._points) > _MOST_POINTS:
            self._points = self._points[::2]

    def _close(self, points: list[Point]) -> None:
        timings = np.array([point.timings for point in points])
        # A GPU's clock is too large for a float to keep its nanoseconds, so subtract first.
        between = (timings[1:] - timings[:-1]).view(np.int64)
        whole = (timings[-1] - timings[0]).view(np.int64).T
        if whole[:_DURATION].min() < 0:  # a clock was reset
            return
        idle = between[:, :, _IDLE]
        # Over several steps, the ranks' luck evens out as the root of their number.
        evened = np.sqrt(np.maximum(between[:, 0, _STEP], 1))
        uneven_ns = (idle.max(axis=1) - idle.sum(axis=1) / self._size) @ evened
        first, last, most = points[0], points[-1], whole.max(axis=1).tolist()
        self.stretches.append(
            Stretch(
                first.sequence + 1,
                last.sequence - first.sequence,
                most[_STEP],
                most[_CLOCK] / 1e9,
                last.heard_at,
                max(sum(between[:, :, _BUSY].min(axis=1).tolist()) / 1e9, 0.0),
                float(uneven_ns) / 1e9,
                *self._compare(points[1:], timings[1:, :, _DURATION]),
            )
        )
        row = (whole[[_CLOCK, _BUSY, _IDLE, _STEP]] * _UNITS).astype(np.float32)
        self._tables = np.concatenate([self._tables[:, 1 - MOST_STRETCHES :], row[:, None]], axis=1)
        self.elapsed, self.busy, self.idle, self.steps = self._tables

    def _compare(self, points: list[Point], durations: NDArray[np.uint64]) -> tuple[float, float, float, Kind | None]:
        longest_ns, by_kind = 0, dict[Kind, tuple[float, int]]()
        for point, most, least in zip(points, durations.max(1).tolist(), durations.min(1).tolist(), strict=True):
            if least and point.size and point.function in _SYMMETRIC:
                kind = point.function, round(4 * math.log2(point.size))
                seconds, size = by_kind.get(kind, (0.0, 0))
                longest_ns, by_kind[kind] = longest_ns + most, (seconds + least / 1e9, size + point.size)
        shortest_s = usual_s = 0.0
        for kind, (seconds, size) in by_kind.items():
            self._learn(kind, seconds / size)
            shortest_s, usual_s = shortest_s + seconds, usual_s + self.usual_s.get(kind, seconds / size) * size
        return longest_ns / 1e9, shortest_s, usual_s, max(by_kind, key=by_kind.__getitem__, default=None)

    def _learn(self, kind: Kind, seconds_a_byte: float) -> None:
        if kind not in self._runs and len(self._runs) >= _MOST_KINDS:
            return
        run = self._runs.setdefault(kind, [])
        run.append(seconds_a_byte)
        if len(run) == _RUN:
            self.usual_s[kind] = min(sorted(run)[_RUN // 2], self.usual_s.get(kind, math.inf))
            run.clear()
