"""Signs that a process which makes no call is working all the same.

Its own CPU time is none: CUDA's waits and NCCL's proxy spin. Each `look` answers in words, or with "".
"""

import contextlib
import re
from collections import Counter, deque
from collections.abc import Collection
from typing import NamedTuple

from . import proc
from ._stacks import MAIN_THREAD, Sample, Stack

# Above a loop that prints while it waits.
_MAIN_THREAD_BYTES_PER_S = 4 << 10
# Above the loggers and monitors that run beside a stalled rank.
_BYTES_PER_S = 256 << 10
_CHILD_CORES = 0.15
_MOST_CHILDREN = 256
# Reading a mapped file shows only as these.
_MAJOR_FAULTS_PER_S = 20
# A loop that polls or spins is seen in fewer functions, and at fewer lines, than these.
_FUNCTIONS_OF_WORK, _LINES_OF_WORK = 3, 5
# The rarest samples are left out: an unpaused stack can be read torn.
_SAMPLES_BELIEVED = 0.98
_SECONDS_COMPARED = 6
_STANDARD_LIBRARY = re.compile(r"\((<frozen |.*/lib(64)?/python3\.\w+/(?!(site|dist)-packages/))")


class _Totals(NamedTuple):
    at: float
    main_bytes: int
    bytes: int
    major_faults: int
    reaped_cpu_s: float
    children: dict[int, tuple[str, float, int]]  # name, CPU seconds and bytes


class Counters:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._before: _Totals | None = None
        self.denied = False
        self.in_kernel = True

    def look(self, now: float, ranks: Collection[int]) -> str:
        stat = proc.read_stat(self._pid)
        if stat is None:
            return ""
        self.in_kernel &= stat.state == "D"
        main, whole = self._io(f"{self._pid}/task/{self._pid}"), self._io(str(self._pid))
        totals = _Totals(now, main, whole, stat.major_faults, stat.reaped_cpu_s, _children(self._pid, ranks))
        before, self._before = self._before, totals
        return "" if before is None else _difference(before, totals)

    def _io(self, path: str) -> int:
        try:
            return proc.io_bytes(path)
        except OSError as error:
            self.denied |= isinstance(error, PermissionError)
            return 0


def _difference(before: _Totals, after: _Totals) -> str:
    seconds = max(after.at - before.at, 1.0)
    rate = (after.bytes - before.bytes) / seconds
    if rate >= _BYTES_PER_S or (after.main_bytes - before.main_bytes) / seconds >= _MAIN_THREAD_BYTES_PER_S:
        return f"it reads or writes {_spelled(rate)}"
    if (after.major_faults - before.major_faults) / seconds >= _MAJOR_FAULTS_PER_S:
        return "it reads mapped files"
    for pid, (name, cpu_s, size) in after.children.items():
        _, cpu_before_s, size_before = before.children.get(pid, (name, 0.0, 0))
        if (size - size_before) / seconds >= _BYTES_PER_S:
            return f"its child {name} (pid {pid}) reads or writes {_spelled((size - size_before) / seconds)}"
        if (cpu_s - cpu_before_s) / seconds >= _CHILD_CORES:
            return f"its child {name} (pid {pid}) is computing"
    return (
        "it runs one child after another" if after.reaped_cpu_s - before.reaped_cpu_s >= _CHILD_CORES * seconds else ""
    )


def _spelled(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e6:,.0f} MB/s" if bytes_per_s >= 1e6 else f"{bytes_per_s / 1e3:.0f} kB/s"


def _children(pid: int, ranks: Collection[int]) -> dict[int, tuple[str, float, int]]:
    """All descendants but other ranks and theirs: under some launchers, rank 0 starts the rest."""
    found: dict[int, tuple[str, float, int]] = {}
    parents = [pid]
    while parents and len(found) < _MOST_CHILDREN:
        for child in proc.children(parents.pop()):
            if child not in ranks and child not in found and (stat := proc.read_stat(child)):
                size = 0
                with contextlib.suppress(OSError):
                    size = proc.io_bytes(str(child))
                found[child] = stat.name, stat.cpu_s + stat.reaped_cpu_s, size
                parents.append(child)
    return found


class Movement:
    def __init__(self) -> None:
        self._recent: deque[dict[str, Counter[Stack]]] = deque(maxlen=_SECONDS_COMPARED)
        self._visited: set[int] = set()

    def look(self, sample: Sample) -> str:
        threads = {name: _places(seen) for name, seen in sample.threads.items() if not name.startswith("ccld-")}
        previous = self._recent[-1] if self._recent else threads
        self._recent.append(threads)
        main = threads.get(MAIN_THREAD, Counter())
        somewhere_new = bool(self._visited and main) and hash(main.most_common(1)[0][0]) not in self._visited
        self._visited.update(map(hash, main))
        changing = (name for name, seen in threads.items() if len({*seen, *previous.get(name, ())}) > 1)
        return "its stack keeps changing" if somewhere_new or any(map(self._is_varied, changing)) else ""

    def _is_varied(self, thread: str) -> bool:
        seen = sum((threads.get(thread, Counter()) for threads in self._recent), Counter[Stack]())
        places, left = [], _SAMPLES_BELIEVED * seen.total()
        for stack, count in seen.most_common():
            if left > 0:
                places.append(stack)
            left -= count
        functions = {tuple(frame.rpartition(":")[0] for frame in stack) for stack in places}
        return len(functions) >= _FUNCTIONS_OF_WORK or len(places) >= _LINES_OF_WORK


def _places(seen: Counter[Stack]) -> Counter[Stack]:
    """A loop that polls a queue or a path wanders through the standard library, and stays at one line of its own."""
    places = Counter[Stack]()
    for stack, count in seen.items():
        while stack and _STANDARD_LIBRARY.search(stack[-1]):
            stack = stack[:-1]
        places[stack] += count
    return places
