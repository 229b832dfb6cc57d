"""A made-up job whose time is known exactly. Its rings' records pass through the agent's own periods."""

from typing import NamedTuple

import numpy as np

from ccld_analyzer.state.operations import function_code
from ccld_probe.agent.ranks.durations import OwnTimes
from ccld_probe.agent.ranks.periods import Period, Periods
from ccld_probe.agent.ring import layout
from support.analyzers import batch


class Call(NamedTuple):
    """It blocks, and ends `cost_s` after the last rank has come."""

    compute_s: object  # before it: a number, or one for each rank
    cost_s: float
    bytes: int = 64
    function: str = "all_reduce"


class TimedJob:
    """`calls` gives those of a step by its number."""

    def __init__(self, calls, size=4, *, name="job", optimizer=True, on_gpu=False, group="world"):
        self.name, self.size, self.calls, self._optimizer, self._group = name, size, calls, optimizer, group
        self._periods, self._own_times = ([make() for _ in range(size)] for make in (Periods, OwnTimes))
        self._communicators = np.zeros(1, layout.COMMUNICATOR)
        self._communicators["number"], self._communicators["clock"], self._communicators["timed"] = 1, on_gpu, 1
        self._now_s, self._ended_s, self._step, self._count = 0, 0.0, 0, 0
        self._idle_s, self._unread = np.zeros(size), np.zeros((size, 0), layout.RECORD)

    def second(self, state="running", *, kept=lambda records: records):
        """The agent's next batch. Records that are not `kept` were overwritten."""
        self._now_s += 1
        while self._ended_s <= self._now_s:
            self._unread = np.concatenate([self._unread, self._next_step()], axis=1)
        over = np.count_nonzero(self._unread[0]["end_ns"] <= _on_clock(self._now_s, 0))
        read, self._unread = self._unread[:, :over], self._unread[:, over:]
        told = batch(self.name, state, ranks=range(self.size), size=self.size, operations=self._now_s)
        made = []
        for rank, (periods, records) in enumerate(zip(self._periods, map(kept, read), strict=True)):
            timed = self._own_times[rank].of(records, self._communicators, after_loss=over > len(records))
            periods.add(records, timed, over - len(records))
            periods.close(self._now_s, self.size, last_time=state == "dead")
            for table in periods.latest:
                table["rank"] = rank
            made.append(periods.latest)
            periods.latest = Period()
            membership = told.ranks[rank].memberships[0]
            membership.name, membership.gpu_clock = self._group, bool(self._communicators["clock"][0])
        for name, parts in zip(("periods", "totals", "samples"), zip(*made, strict=True), strict=True):
            setattr(told.tables, name, np.concatenate(parts).tobytes())
        return told

    def _next_step(self):
        calls, ranks = self.calls(self._step), np.arange(self.size)[:, None]
        compute_s = np.array([np.broadcast_to(call.compute_s, self.size) for call in calls]).T
        latest_s = compute_s.max(axis=0)
        lengths_s = latest_s + [call.cost_s for call in calls]
        ends_s, idle_s = self._ended_s + lengths_s.cumsum(), self._idle_s[:, None] + compute_s.cumsum(axis=1)
        records = np.zeros(compute_s.shape, layout.RECORD)
        records["kind"], records["communicator"], records["step"] = (
            layout.RECORD_FINISH,
            1,
            self._step * self._optimizer,
        )
        records["function"] = [function_code(call.function) for call in calls]
        records["bytes"], records["sequence"] = [call.bytes for call in calls], self._count + 1 + np.arange(len(calls))
        records["start_ns"], records["end_ns"] = (
            _on_clock(ends_s - lengths_s + compute_s, ranks),
            _on_clock(ends_s, ranks),
        )
        records["idle_ns"], records["busy_ns"] = idle_s * 1e9, (ends_s - idle_s) * 1e9
        self._ended_s, self._idle_s = ends_s[-1], idle_s[:, -1]
        self._step, self._count = self._step + 1, self._count + len(calls)
        return records


def _on_clock(seconds, ranks):
    """No two ranks' clocks agree."""
    return np.rint((seconds + 1000 * (ranks + 1)) * 1e9)
