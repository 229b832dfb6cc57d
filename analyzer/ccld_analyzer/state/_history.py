"""A communicator's recent past as stretches: runs of operations that all of its members have reported."""

import math
from collections import deque
from typing import Any, NamedTuple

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
# The usual time of a kind of operation is the least median of so many in a row. So a fault never becomes usual.
_RUN = 16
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
    bytes: int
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
        # Seconds by stretch, oldest first, and by local rank. Made late, since a size is only an agent's word.
        self.elapsed = self.busy = self.idle = np.empty((0, size), np.float32)
        self.stepped: NDArray[np.bool_] = np.empty((0, size), bool)
        self.usual_s: dict[Kind, float] = {}  # per byte, as is the next
        self.latest_s: dict[Kind, float] = {}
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
        if abs(int(last[0, 0]) - int(first[0, 0])) < STRETCH_S * 1e9:
            pass
        elif not stepping or (last[:, 4] != first[:, 4]).any():
            self._close(self._points)
            self._points = [point]
        if len(self._points) > _MOST_POINTS:
            self._points = self._points[::2]

    def _close(self, points: list[Point]) -> None:
        timings = np.stack([point.timings for point in points])
        # A GPU's clock is too large for a float to keep its nanoseconds, so subtract first.
        between = (timings[1:, :, :5] - timings[:-1, :, :5]).view(np.int64)
        whole = between.sum(axis=0)
        if whole.min() < 0:  # a clock was reset
            return
        elapsed, busy, idle = (whole[:, :3].T / 1e9).astype(np.float32)
        idle_between = between[:, :, 2]
        # Over several steps, the ranks' luck evens out as the root of their number.
        evened = np.sqrt(np.maximum(between[:, 0, 4], 1))
        uneven_ns = ((idle_between.max(axis=1) - idle_between.sum(axis=1) / self._size) * evened).sum()
        first, last = points[0], points[-1]
        self.stretches.append(
            Stretch(
                first.sequence + 1,
                last.sequence - first.sequence,
                int(whole[:, 4].max()),
                int(whole[0, 3]),
                float(elapsed.max()),
                last.heard_at,
                max(float(between[:, :, 1].min(axis=1).sum()) / 1e9, 0.0),
                float(uneven_ns) / 1e9,
                *self._compare(points[1:], timings[1:, :, 5]),
            )
        )
        self.elapsed, self.busy = _appended(self.elapsed, elapsed), _appended(self.busy, busy)
        self.idle, self.stepped = _appended(self.idle, idle), _appended(self.stepped, whole[:, 4] != 0)

    def _compare(self, points: list[Point], durations: NDArray[np.uint64]) -> tuple[float, float, float, Kind | None]:
        longest_s = shortest_s = usual_s = 0.0
        by_kind: dict[Kind, float] = {}
        for point, most, least in zip(points, durations.max(1).tolist(), durations.min(1).tolist(), strict=True):
            if least and point.size and point.function in _SYMMETRIC:
                kind = point.function, round(4 * math.log2(point.size))
                self._learn(kind, least / 1e9 / point.size)
                longest_s, shortest_s = longest_s + most / 1e9, shortest_s + least / 1e9
                usual_s += self.usual_s[kind] * point.size if kind in self.usual_s else least / 1e9
                by_kind[kind] = by_kind.get(kind, 0) + least
        return longest_s, shortest_s, usual_s, max(by_kind, key=by_kind.__getitem__, default=None)

    def _learn(self, kind: Kind, seconds_a_byte: float) -> None:
        if kind not in self._runs and len(self._runs) >= _MOST_KINDS:
            return
        run = self._runs.setdefault(kind, [])
        run.append(seconds_a_byte)
        if len(run) == _RUN:
            self.latest_s[kind] = sorted(run)[_RUN // 2]
            self.usual_s[kind] = min(self.latest_s[kind], self.usual_s.get(kind, math.inf))
            run.clear()


def _appended(table: NDArray[Any], row: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([table[1 - MOST_STRETCHES :], row[None]])
