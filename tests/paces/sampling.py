"""A group's collectives, thinned as an agent would, into the histories of its communicators."""

import math

import numpy as np

from ccld_analyzer.state._history import Point, Timing
from ccld_probe.agent._sampling import TIMINGS_PER_READ


def strides(steps, count: int) -> dict[str, int]:
    """By group. An agent reads once a second, and shares its budget evenly."""
    step_s = float(np.median(steps.seconds[:count] - steps.work.lead[:count].max(axis=(1, 2, 3))))
    rates = {group: len(operations.sizes) / step_s for group, operations in steps.groups.items()}
    if sum(rates.values()) <= TIMINGS_PER_READ:
        return dict.fromkeys(rates, 1)
    share = TIMINGS_PER_READ // len(rates)
    return {group: 2 ** math.ceil(math.log2(max(rate / share, 1))) for group, rate in rates.items()}


class Sampler:
    def __init__(self, communicators, members, origins_ns):
        self._histories = [communicator.history for communicator in communicators]
        self._members, self._origins_ns = members, origins_ns[members]
        self._sequence = self._bytes = 0
        self._busy_s = np.zeros(members.size)
        self._heads, self._steps, self._tables, self._sent = [], np.empty(0), None, 0

    def load(self, operations, stride, clock_s, idle_s, numbers):
        """Takes a run of steps, given the clock, each rank's idle time and the step's number as each began."""
        count, each, moved = len(clock_s), len(operations.sizes), operations.sizes.cumsum()
        sequences = np.arange((self._sequence // stride + 1) * stride, self._sequence + count * each + 1, stride)
        steps, places = np.divmod(sequences - self._sequence - 1, each)
        busy_s = totals(self._busy_s, operations.busy[:count])
        clock, busy, idle, duration = np.broadcast_arrays(*operations.at(steps, places))
        table = np.empty((len(steps), self._members.size, len(Timing._fields)), np.uint64)
        for column, within, before in ((0, clock, clock_s[:, None]), (1, busy, busy_s), (2, idle, idle_s)):
            table[:, :, column] = (within.reshape(table.shape[:2]) + before[steps]) * 1e9
        table[:, :, 3] = (self._bytes + steps * moved[-1] + moved[places])[:, None]
        table[:, :, 4], table[:, :, 5] = numbers[steps, None], duration.reshape(table.shape[:2]) * 1e9
        self._tables = table.take(self._members, axis=1)
        self._tables[..., 0] += self._origins_ns
        functions = [operations.functions[place] for place in places.tolist()]
        self._heads = list(zip(sequences.tolist(), functions, operations.sizes[places].tolist(), strict=True))
        self._steps, self._sent, self._busy_s = steps, 0, busy_s[-1]
        self._sequence, self._bytes = self._sequence + count * each, self._bytes + count * int(moved[-1])

    def send(self, step, now, stepping):
        """All up to the end of that step of the run."""
        last = int(np.searchsorted(self._steps, step, "right"))
        for (sequence, function, size), tables in zip(
            self._heads[self._sent : last], self._tables[self._sent : last], strict=True
        ):
            for history, timings in zip(self._histories, tables, strict=True):
                history.add_point(Point(sequence, function, size, now, timings), stepping)
        self._sent = last


def totals(before, by_step):
    """By rank, as each step began and as the last one ended."""
    return np.concatenate([before[None], by_step.reshape(len(by_step), -1)]).cumsum(axis=0)
