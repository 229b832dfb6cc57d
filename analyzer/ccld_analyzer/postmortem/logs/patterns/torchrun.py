"""torchrun's lines on the start of a job and the end of its workers."""

import re
from collections.abc import Hashable

from ...evidence import MAX_RANKS
from ..clock import time_in
from ..facts import Signalled, WorkerExit, WorldSize
from ..pattern import LogPattern
from ..prefixes import origin, quoted, short_host
from ..scan import Line
from ..timeline import Timeline

# Other hosts' lines may come between the lines of the final report.
_NEARBY_LINES = 40
_LAUNCHER_PID = re.compile(r"\.\d{6} (\d+) ", re.ASCII)
_HOST = re.compile(r"\bhost\s*: (\S+)$")
_STATUS = re.compile(r"\bexitcode\s*: (-?\d{1,3}) \(pid: (\d{1,9})\)", re.ASCII)


def _first_exit(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    """Record the first worker to fail on a host. Each torchrun prints this once in an attempt, with no global rank."""
    pid, label, launcher = int(match["pid"]), line.origin.label, _LAUNCHER_PID.search(line.text)
    if launcher or label:
        # Launchers in containers share a pid, so the count of final reports is part of the key.
        timeline.piece.mark((timeline.file, label, launcher and launcher[1], timeline.torchrun_reports), pid)
    ended = WorkerExit(None, line.origin.host, pid, int(match["status"]), True, quoted(match[0]))
    _note_exit(timeline, ended, (label, pid), time_in(line.text))


def _report_entry(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    """Record one entry of the table of failures that torchrun prints when it gives up."""
    before, after = (
        (text for text in lines(_NEARBY_LINES) if origin(text).label == line.origin.label)
        for lines in (line.before, line.after)
    )
    host, when, index = (next(before, "") for _ in range(3))
    if (rank := int(match[1])) < MAX_RANKS and (status := _STATUS.search(next(after, ""))):
        pid, first = int(status[2]), index.endswith("[0]:")
        name = short_host(named[1]) if (named := _HOST.search(host)) else None
        words = f"torchrun reports exitcode {status[1]} (pid {pid})"
        timeline.mark(("pid", rank), pid)
        timeline.torchrun_reports += first
        _note_exit(timeline, WorkerExit(rank, name, pid, int(status[1]), first, words), rank, time_in(when))


def _note_exit(timeline: Timeline, ended: WorkerExit, key: Hashable, at: int | None) -> None:
    timeline.fail(at, death=True)
    timeline.note(ended, key)
    if timeline.cancelled:
        timeline.note(Signalled(ended.pid))
    if ended.first:  # torchrun names the first failure in the last lines of an attempt
        timeline.cut()


def _restart(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    timeline.launch()
    # Each host counts its own restarts, so the count cannot separate attempts.
    timeline.piece.restarts = max(timeline.piece.restarts, int(match[1]))


def _world_size(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    if 0 < (size := int(match[1])) <= MAX_RANKS:
        timeline.mark("world size", size)
        timeline.note(WorldSize(size))


PATTERNS = (
    LogPattern(
        b"local_rank: ",
        r"\brank\s*: (\d{1,6}) \(local_rank: \d+\)",
        _report_entry,
        ("[0]:\n time : 2026-03-09_10:15:02\n host : node-b\n rank : 11 (local_rank: 3)\n exitcode : -9 (pid: 4321)",),
    ),
    LogPattern(
        b"local_rank: ",
        r"failed \(exitcode: (?P<status>-?\d{1,3})\) local_rank: \d+ \(pid: (?P<pid>\d{1,9})\)",
        _first_exit,
        ("E0309 10:15:02.123000 4300 api.py:1002] failed (exitcode: -9) local_rank: 3 (pid: 4321) of binary: python",),
    ),
    LogPattern(
        b" closing signal",
        r"Sending process (\d{1,9}) closing signal",
        lambda match, line, timeline: timeline.note(Signalled(int(match[1]))),
        ("W0309 10:15:02.123000 4300 api.py:1028] Sending process 4322 closing signal SIGTERM",),
    ),
    LogPattern(b"restart_count=", r"\brestart_count=(\d{1,6})$", _restart, ("  restart_count=1",)),
    LogPattern(
        b"global_world_sizes",
        r"global_world_sizes=\[(\d{1,6})[,\]]",
        _world_size,
        ("  global_world_sizes=[16, 16, 16, 16, 16, 16, 16, 16]",),
    ),
    LogPattern(
        b"OMP_NUM_THREADS environment variable",
        r"OMP_NUM_THREADS environment variable",
        lambda match, line, timeline: timeline.launch(),
        ("Setting OMP_NUM_THREADS environment variable for each process to be 1 in default, to avoid your system",),
    ),
)
