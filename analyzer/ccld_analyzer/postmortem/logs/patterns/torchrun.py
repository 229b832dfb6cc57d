"""torchrun's lines on the start of a job and the end of its workers."""

import re

from ...evidence import MAX_RANKS
from ..clock import time_in
from ..facts import Launch, Signalled, WorkerExit, WorldSize, record
from ..pattern import LogPattern, Parser
from ..prefixes import Origin, origin, quoted, short_host
from ..scan import Line
from ..timeline import Timeline

# Other hosts' lines may come between the lines of the final report.
_NEARBY_LINES = 40
_LAUNCHER_PID = re.compile(r"\.\d{6} (\d+) ", re.ASCII)
_RANK = re.compile(r"\brank\s*: (\d{1,6}) \(local_rank: \d+\)", re.ASCII)
_HOST = re.compile(r"\bhost\s*: (\S+)$")
_STATUS = re.compile(r"\bexitcode\s*: (-?\d{1,3}) \(pid: (\d{1,9})\)", re.ASCII)


def _first_exit(match: re.Match[str], origin: Origin) -> WorkerExit:
    launcher = origin.label, found[1] if (found := _LAUNCHER_PID.search(match.string)) else ""
    pid, status, at = int(match["pid"]), int(match["status"]), time_in(match.string)
    return WorkerExit(None, origin.host, pid, status, True, quoted(match[0]), at, launcher)


PATTERNS = (
    LogPattern(
        b"local_rank: ",
        r"failed \(exitcode: (?P<status>-?\d{1,3})\) local_rank: \d+ \(pid: (?P<pid>\d{1,9})\)",
        _first_exit,
        ("E0309 10:15:02.123000 4300 api.py:1002] failed (exitcode: -9) local_rank: 3 (pid: 4321) of binary: python",),
    ),
    LogPattern(
        b" closing signal",
        r"Sending process (\d{1,9}) closing signal",
        lambda match, _: Signalled(int(match[1])),
        ("W0309 10:15:02.123000 4300 api.py:1028] Sending process 4322 closing signal SIGTERM",),
    ),
    LogPattern(
        b"restart_count=", r"\brestart_count=(\d{1,6})$", lambda match, _: Launch(int(match[1])), ("  restart_count=1",)
    ),
    LogPattern(
        b"global_world_sizes",
        r"global_world_sizes=\[(\d{1,6})[,\]]",
        lambda match, _: WorldSize(size) if 0 < (size := int(match[1])) <= MAX_RANKS else [],
        ("  global_world_sizes=[16, 16, 16, 16, 16, 16, 16, 16]",),
    ),
    LogPattern(
        b"OMP_NUM_THREADS environment variable",
        r"OMP_NUM_THREADS environment variable",
        lambda *_: Launch(),
        ("Setting OMP_NUM_THREADS environment variable for each process to be 1 in default, to avoid your system",),
    ),
)


def _read_report(line: Line, timeline: Timeline) -> None:
    """Read one entry of the table of failures that torchrun prints when it gives up."""
    if not (found := _RANK.search(line.text)) or (rank := int(found[1])) >= MAX_RANKS:
        return
    before, after = (
        (text for text in lines(_NEARBY_LINES) if origin(text).label == line.origin.label)
        for lines in (line.before, line.after)
    )
    host, when, index = (next(before, "") for _ in range(3))
    if status := _STATUS.search(next(after, "")):
        pid, first = int(status[2]), index.endswith("[0]:")
        name = short_host(named[1]) if (named := _HOST.search(host)) else None
        words = f"torchrun reports exitcode {status[1]} (pid {pid})"
        record(WorkerExit(rank, name, pid, int(status[1]), first, words, time_in(when)), timeline)


PARSER = Parser(
    (b"local_rank: ",),
    _read_report,
    ("[0]:\n time : 2026-03-09_10:15:02\n host : node-b\n rank : 11 (local_rank: 3)\n exitcode : -9 (pid: 4321)",),
)
