"""Tracks what a rank has lost: a DataLoader's worker, or any process of its cgroup to the OOM killer."""

import contextlib
import math
import os
import re
from itertools import takewhile
from pathlib import Path
from typing import Any

from .. import cgroups, proc
from .node import Loss

# PyTorch may find a dead worker only after 5 s. An older OOM kill was that of another process.
_OOM_KILL_WITHIN_S = 10.0
# A rank's clean-up makes fewer operations than this. After more, it has got over the loss of its worker.
_OPERATIONS_OF_RECOVERY = 16
_OOM_KILLS = re.compile(rb"^oom_kill (\d+)$", re.MULTILINE)


class Losses:
    def __init__(self) -> None:
        self.report: Loss | None = None
        self._pid = 0
        self._counter: Path | None = None
        self._oom_kills: int | None = None
        self._oom_kill_at = -math.inf
        self._worker, self._worker_oom_killed = 0, False

    def read(self, pid: int, header: Any, now: float, *, dead: bool) -> None:
        """Follow the ring's header and the rank's cgroup. `pid` is the ring's verified writer, or 0."""
        if pid and pid != self._pid:
            self._pid, self._counter, self._oom_kills = pid, _find_counter(pid), None
        if self._counter and (count := _read_count(self._counter)) is not None:
            if self._oom_kills is not None and count > self._oom_kills:
                self._oom_kill_at = now
            self._oom_kills = count
        recent = now - self._oom_kill_at <= _OOM_KILL_WITHIN_S
        recovered = int(header["operations"]) - int(header["worker_lost_after"]) > _OPERATIONS_OF_RECOVERY
        worker = 0 if recovered else int(header["lost_worker"])
        if worker != self._worker:
            self._worker, self._worker_oom_killed = worker, recent
        if worker:
            status = int(header["lost_worker_status"])
            self.report = Loss(worker, status, self._worker_oom_killed)
        else:
            self.report = Loss(oom_kill=True) if dead and recent else None


def _find_counter(pid: int) -> Path | None:
    """Return the file that counts OOM kills in the process's cgroup. In version 2, it may be an ancestor's."""
    for version, folder in cgroups.folders(pid, "memory"):
        above = takewhile(lambda parent: os.path.exists(parent / "cgroup.procs"), folder.parents)
        files = [folder / "memory.oom_control"] if version == 1 else (one / "memory.events" for one in (folder, *above))
        if found := next((file for file in files if _read_count(file) is not None), None):
            return found
    return None


def _read_count(file: Path) -> int | None:
    with contextlib.suppress(OSError):  # the cgroup is removed soon after its last process has ended
        if found := _OOM_KILLS.search(proc.read_line(str(file))):
            return int(found[1])
    return None
