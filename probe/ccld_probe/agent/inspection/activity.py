"""Detects that a rank which makes no call is still working, so that it is not blamed for a stall.

The rank's own CPU time is no such sign, because CUDA's waits and NCCL's proxy thread spin.
"""

import contextlib
import re
from collections import Counter, deque
from collections.abc import Collection
from typing import NamedTuple

from .. import proc
from .stacks import MAIN_THREAD, Sample, Stack

# More than a loop writes that prints while it waits.
_MAIN_THREAD_BYTES_PER_S = 4 << 10
# More than the loggers and monitors beside a stalled rank read and write.
_BYTES_PER_S = 256 << 10
_CHILD_CORES = 0.15
_MAX_CHILDREN = 256
# Reading a memory-mapped file shows only as page faults.
_MAJOR_FAULTS_PER_S = 20
# A loop that polls or spins is seen in fewer functions, and at fewer lines, than these.
_FUNCTIONS_OF_WORK, _LINES_OF_WORK = 3, 5
# The rarest samples are ignored, because a stack that is read from a running process can be inconsistent.
_SHARE_OF_SAMPLES_USED = 0.98
_SECONDS_COMPARED = 6
_STANDARD_LIBRARY = re.compile(r"\((<frozen |.*/lib(64)?/python3\.\w+/(?!(site|dist)-packages/))")


class _Totals(NamedTuple):
    at: float
    main_bytes: int
    bytes: int
    major_faults: int
    reaped_cpu_s: float
    children: dict[int, tuple[str, float, int]]  # name, CPU seconds and bytes


class ProcessActivity:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._before: _Totals | None = None
        self.denied = False
        self.in_kernel = True

    def check(self, now: float, ranks: Collection[int]) -> str:
        """Describe the process's I/O, page faults or busy children since the previous check, or return ""."""
        stat = proc.read_stat(self._pid)
        if stat is None:
            return ""
        self.in_kernel &= stat.state == "D"
        main, whole = self._io(f"{self._pid}/task/{self._pid}"), self._io(str(self._pid))
        totals = _Totals(now, main, whole, stat.major_faults, stat.reaped_cpu_s, _children(self._pid, ranks))
        before, self._before = self._before, totals
        return "" if before is None else _describe_work(before, totals)

    def _io(self, path: str) -> int:
        try:
            return proc.io_bytes(path)
        except OSError as error:
            self.denied |= isinstance(error, PermissionError)
            return 0


def _describe_work(before: _Totals, after: _Totals) -> str:
    seconds = max(after.at - before.at, 1.0)
    rate = (after.bytes - before.bytes) / seconds
    if rate >= _BYTES_PER_S or (after.main_bytes - before.main_bytes) / seconds >= _MAIN_THREAD_BYTES_PER_S:
        return f"it reads or writes {_format_rate(rate)}"
    if (after.major_faults - before.major_faults) / seconds >= _MAJOR_FAULTS_PER_S:
        return "it reads memory-mapped files"
    for pid, (name, cpu_s, size) in after.children.items():
        _, cpu_before_s, size_before = before.children.get(pid, (name, 0.0, 0))
        if (size - size_before) / seconds >= _BYTES_PER_S:
            return f"its child {name} (pid {pid}) reads or writes {_format_rate((size - size_before) / seconds)}"
        if (cpu_s - cpu_before_s) / seconds >= _CHILD_CORES:
            return f"its child {name} (pid {pid}) is computing"
    reaped_cores = (after.reaped_cpu_s - before.reaped_cpu_s) / seconds
    return "it runs short-lived child processes" if reaped_cores >= _CHILD_CORES else ""


def _format_rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e6:,.0f} MB/s" if bytes_per_s >= 1e6 else f"{bytes_per_s / 1e3:.0f} kB/s"


def _children(pid: int, ranks: Collection[int]) -> dict[int, tuple[str, float, int]]:
    """Return a rank's descendants, except other ranks and their children: rank 0 may have started the others."""
    found: dict[int, tuple[str, float, int]] = {}
    parents = [pid]
    while parents and len(found) < _MAX_CHILDREN:
        for child in proc.children(parents.pop()):
            if child not in ranks and child not in found and (stat := proc.read_stat(child)):
                size = 0
                with contextlib.suppress(OSError):
                    size = proc.io_bytes(str(child))
                found[child] = stat.name, stat.cpu_s + stat.reaped_cpu_s, size
                parents.append(child)
    return found


class StackActivity:
    def __init__(self) -> None:
        self._recent: deque[dict[str, Counter[Stack]]] = deque(maxlen=_SECONDS_COMPARED)
        self._visited: set[int] = set()

    def check(self, sample: Sample) -> str:
        """Add a stack sample, and describe the work that the recent samples show, or return ""."""
        threads = {name: _user_stacks(seen) for name, seen in sample.threads.items() if not name.startswith("ccld-")}
        previous = self._recent[-1] if self._recent else threads
        self._recent.append(threads)
        main = threads.get(MAIN_THREAD, Counter())
        somewhere_new = bool(self._visited and main) and hash(main.most_common(1)[0][0]) not in self._visited
        self._visited.update(map(hash, main))
        changing = (name for name, seen in threads.items() if len({*seen, *previous.get(name, ())}) > 1)
        return "its stack keeps changing" if somewhere_new or any(map(self._is_varied, changing)) else ""

    def _is_varied(self, thread: str) -> bool:
        seen = sum((threads.get(thread, Counter()) for threads in self._recent), Counter[Stack]())
        stacks, left = [], _SHARE_OF_SAMPLES_USED * seen.total()
        for stack, count in seen.most_common():
            if left > 0:
                stacks.append(stack)
            left -= count
        functions = {tuple(frame.rpartition(":")[0] for frame in stack) for stack in stacks}
        return len(functions) >= _FUNCTIONS_OF_WORK or len(stacks) >= _LINES_OF_WORK


def _user_stacks(seen: Counter[Stack]) -> Counter[Stack]:
    """Strip the innermost standard-library frames, so that a loop which polls a queue counts as a single line."""
    stacks = Counter[Stack]()
    for stack, count in seen.items():
        while stack and _STANDARD_LIBRARY.search(stack[-1]):
            stack = stack[:-1]
        stacks[stack] += count
    return stacks
