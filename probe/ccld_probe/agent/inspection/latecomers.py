"""Finds latecomers, the ranks that have no ring yet, by the environment variables that their launcher set."""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from .. import proc
from ..collectors.poller import Poller
from ..ranks.identity import meetings, variables
from ..ring.location import DEFAULT_DIRECTORY

Place = tuple[int, int]  # the hash of a launch (its "meeting"), and a rank in it

_SEARCH_EVERY_S = 1.0


class Latecomers:
    """Searches /proc on its own thread, because reading the environment of a stuck process can block."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._wanted: frozenset[Place] = frozenset()
        self._found: Mapping[Place, proc.Process] = {}
        self._poller = Poller("latecomers", self._poll, threading.Event())

    def processes(self, wanted: frozenset[Place]) -> dict[Place, proc.Process]:
        self._wanted = wanted
        if wanted:
            self._poller.start()
        return {place: process for place, process in self._found.items() if place in wanted}

    def _poll(self) -> float | None:
        self._found = self._search(wanted) if (wanted := self._wanted) else {}
        return _SEARCH_EVERY_S if wanted else None

    def _search(self, wanted: frozenset[Place]) -> dict[Place, proc.Process]:
        families: dict[Place, dict[int, bool]] = defaultdict(dict)
        processes = {}
        for pid in proc.pids():
            with contextlib.suppress(OSError):
                environment = variables(Path(f"/proc/{pid}/environ").read_bytes())
                process = proc.describe(pid) if "NCCL_PROFILER_PLUGIN" in environment else None
                # A launch belongs to one user. A setuid program has its caller's variables and another's rights.
                if process is None or process.user is None:
                    continue
                processes[pid], network = process, os.stat(f"/proc/{pid}/ns/net").st_ino
                for meeting, rank, _ in meetings(environment, process.user, network):
                    if (meeting, rank) in wanted and has_our_probe(self._directory, pid, environment):
                        families[meeting, rank][pid] = "RANK" in environment
        watched = {place: family for place, family in families.items() if not any(map(is_switched_off, family))}
        return {place: processes[pid] for place, family in watched.items() if (pid := _choose_rank_process(family))}


def has_our_probe(ours: Path, pid: int, environment: dict[str, str]) -> bool:
    """Return whether a process with these variables would write its ring in the directory `ours`."""
    if environment.get("CCLD_DETAIL", "").lower() == "off":
        return False
    directory = environment.get("CCLD_RING_DIR") or str(DEFAULT_DIRECTORY)
    # Compare as text first: opening another user's path could hang on its file system.
    return directory == str(ours.absolute()) or (
        directory.startswith("/dev/shm/") and ours.samefile(f"/proc/{pid}/root{directory}")
    )


def _choose_rank_process(family: dict[int, bool]) -> int:
    """Pick the rank among the processes with its variables, such as shells: the topmost Python that has RANK."""
    stats = {pid: stat for pid in family if (family[pid] or not any(family.values())) and (stat := proc.read_stat(pid))}
    stats = {pid: stat for pid, stat in stats.items() if is_python(pid)} or stats
    topmost = [pid for pid, stat in stats.items() if stat.parent not in stats]
    return max(topmost, key=lambda pid: stats[pid].start_ticks, default=0)


def is_switched_off(pid: int) -> bool:
    """Return whether the process's probe is off or could make no ring, so that it may have joined without one."""
    with contextlib.suppress(OSError):
        return any(target.startswith("/memfd:ccld-off") for target in proc.open_files(pid))
    return False


def is_python(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return "python" in os.readlink(f"/proc/{pid}/exe").rpartition("/")[2]
    return False
