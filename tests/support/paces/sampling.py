"""A group's collectives, thinned as an agent would, into the histories of its communicators."""

import math

import numpy as np

from ccld_analyzer.state.history import Timing
from ccld_analyzer.state.operations import function_code
from ccld_analyzer.state.points import Points
from ccld_analyzer.state.settling import add_points
from ccld_probe.agent.ranks.sampling import TIMINGS_PER_READ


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
        self._communicators = np.array([communicator.row for communicator in communicators])
        self._members, self._origins_ns = members, origins_ns
        self._sequence = 0
        self._busy_s = np.zeros(members.size)
        self._sequences, self._steps, self._tables, self._sent = None, np.empty(0), None, 0
        self._ends_s = np.empty(0)

    def load(self, operations, stride, clock_s, idle_s, numbers):
        """Takes a run of steps, given the clock, each rank's idle time and the step's number as each began."""
        count, each = len(clock_s), len(operations.sizes)
        sequences = np.arange((self._sequence // stride + 1) * stride, self._sequence + count * each + 1, stride)
        steps, places = np.divmod(sequences - self._sequence - 1, each)
        busy_s = totals(self._busy_s, operations.busy[:count])
        clock, busy, idle, duration = np.broadcast_arrays(*operations.at(steps, places))
        table = np.empty((len(Timing._fields), len(steps), self._members.size), np.int64)
        timing = Timing(*table)
        for field, within, before in zip(timing, (clock, busy, idle), (clock_s[:, None], busy_s, idle_s), strict=False):
            field[:] = (within.reshape(field.shape) + before[steps]) * 1e9
        self._ends_s = np.maximum.accumulate(timing.clock_ns.max(axis=1)) / 1e9
        timing.clock_ns[:] += self._origins_ns
        timing.step[:], timing.duration_ns[:] = numbers[steps, None], duration.reshape(table.shape[1:]) * 1e9
        functions = np.array([function_code(operations.functions[place]) for place in places.tolist()])
        timing.function[:], timing.size[:] = functions[:, None], operations.sizes[places, None]
        # By field, local rank, communicator and point.
        self._tables = table.take(self._members, axis=2).transpose(0, 3, 2, 1)
        self._sequences, self._steps, self._sent, self._busy_s = sequences, steps, 0, busy_s[-1]
        self._sequence += count * each

    def send(self, job, step, now, stepping):
        """Send all points up to the end of that step of the run."""
        self._send(job, int(self._steps.searchsorted(step, "right")), now, stepping)

    def send_ended(self, job, now, stepping):
        """Send the points that have ended by now, in the middle of a step. Return the last one's sequence, or 0."""
        self._send(job, max(int(self._ends_s.searchsorted(now)), self._sent), now, stepping)
        return int(self._sequences[self._sent - 1]) if self._sent else 0

    def _send(self, job, end, now, stepping):
        first, self._sent = self._sent, end
        if count := self._sent - first:
            values = self._tables[..., first : self._sent].reshape(*self._tables.shape[:2], -1)
            sequences = np.concatenate([self._sequences[first : self._sent]] * len(self._communicators))
            points = Points(self._communicators.repeat(count), sequences, values)
            add_points(job, points, now, stepping)


def totals(before, by_step):
    """By rank, as each step began and as the last one ended."""
    return np.concatenate([before[None], by_step.reshape(len(by_step), -1)]).cumsum(axis=0)
