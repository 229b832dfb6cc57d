"""Collects each rank's CPU use. It shows whether a rank that waits for cores is filling those cores itself."""

import contextlib
import os
import time
from collections.abc import Collection

from ccld_proto.tables import CPU

from .. import proc
from .collector import Readings

# The kernel counts CPU time in ticks of 10 ms, so a rate over a shorter interval is noise.
_MIN_INTERVAL_S = 1.0


class Cpu:
    name, period_s = "cpu", 5.0

    def __init__(self) -> None:
        # The time and the CPU seconds at which each interval began. The key has the start time, as a pid can be reused.
        self._began: dict[tuple[int, int], tuple[float, float]] = {}

    def collect(self, pids: Collection[int]) -> Readings:
        earlier, self._began, rows = self._began, {}, {}
        for pid in pids:
            if (stat := proc.read_stat(pid)) is None:
                continue
            process, now = (pid, stat.start_ticks), time.monotonic()
            began_at, cpu_s = self._began[process] = earlier.get(process, (now, stat.cpu_s))
            if now - began_at >= _MIN_INTERVAL_S:
                self._began[process] = now, stat.cpu_s
                used_cores = max(stat.cpu_s - cpu_s, 0) / (now - began_at)
                with contextlib.suppress(ProcessLookupError):
                    rows[pid] = round(1000 * used_cores), stat.threads, len(os.sched_getaffinity(pid))
        return Readings(tables={CPU: rows})
