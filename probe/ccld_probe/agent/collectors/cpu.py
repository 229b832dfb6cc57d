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
        self._stats: dict[int, proc.Stat] = {}
        self._read_at = 0.0

    def collect(self, pids: Collection[int]) -> Readings:
        now, rows = time.monotonic(), {}
        earlier, interval_s = self._stats, now - self._read_at
        self._stats, self._read_at = {pid: stat for pid in pids if (stat := proc.read_stat(pid))}, now
        for pid, stat in self._stats.items():
            if pid in earlier and interval_s >= _MIN_INTERVAL_S:
                used_cores = max(stat.cpu_s - earlier[pid].cpu_s, 0) / interval_s
                with contextlib.suppress(ProcessLookupError):
                    rows[pid] = round(1000 * used_cores), stat.threads, len(os.sched_getaffinity(pid))
        return Readings(tables={CPU: rows})
