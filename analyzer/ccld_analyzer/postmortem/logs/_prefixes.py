"""What launchers and log collectors put before a line, and the times in it."""

import contextlib
import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from ...schema.text import plain

# A log gives no zone, and none is further than this from UTC.
ZONES_S = 14 * 3600
_QUOTED = 300
_YEAR_S = 366 * 86400
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

# 2026-03-09T10:15:02.123Z | ...
_STAMP = r"(?:\d{4}-\d\d-\d\d[T ][\d:.,+-]{8,30}Z?[ |\t]+)?"
_LABEL = re.compile(
    _STAMP + r"\s*(?:"
    # srun -l:  3: ...
    r"(?P<task>\d{1,6}):\s"
    # mpirun --tag-output: [1,11]<stdout>:...
    r"|\[\d+,(?P<mpi>\d{1,6})\]<std(?:out|err)>:"
    # kubectl logs --prefix: [pod/trainer-1/main] ...
    r"|\[pod/(?P<pod>[\w.-]{1,253})/[\w.-]+\]\s"
    # pdsh: node-a: ... Only a digit or a hyphen tells a host from "stderr: " or "error: ".
    r"|(?P<host>\d+\.\d+\.\d+\.\d+|(?=[a-z]+[\d-])[a-z][a-z\d._-]{1,252}):\s"
    # But not a progress bar's label: epoch-3:  45%|####   | or epoch-3: 45it [00:10, ...
    r"(?!\s*(?:\d+%\||[\d.]+[A-Za-z]+ \[\d+:\d\d))"
    r")",
    re.ASCII,
)
# (Worker pid=4321, ip=10.0.0.5) ...
_RAY = re.compile(r" pid=(?P<pid>\d{1,9})(?:, ip=(?P<host>[\da-f.:]{1,45}))?\)\s", re.ASCII)
_CLOCK = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)"
_TIMES = (
    # E309 10:15:02.123456789, whose fraction comes from another clock
    re.compile(r"\b[EWIF](?P<month>\d{1,2})(?P<day>\d\d) ?" + _CLOCK, re.ASCII),
    # 2026-03-09 10:15:02
    re.compile(r"\d{4}-(?P<month>\d\d)-(?P<day>\d\d)[T _]" + _CLOCK, re.ASCII),
    # Mar  9 10:15:02
    re.compile(rf"(?P<month>{'|'.join(_MONTHS)}) +(?P<day>\d\d?) " + _CLOCK, re.ASCII),
)


class Origin(NamedTuple):
    """None of these is a global rank: a task may be a node's launcher."""

    label: str = ""  # the same on all of one process's lines
    task: int | None = None
    host: str | None = None
    pid: int | None = None
    pod: str | None = None


def origin(text: str) -> Origin:
    if ray := _RAY.search(text):
        return Origin(ray[0], host=ray["host"], pid=int(ray["pid"]))
    if not (match := _LABEL.match(text)):
        return Origin()
    task, host = match["task"] or match["mpi"], match["host"]
    label = task or host or match["pod"]
    return Origin(label, int(task) if task else None, short_host(host) if host else None, pod=match["pod"])


def short_host(name: str) -> str:
    """NCCL cuts a name at its first dot, and torchrun does not."""
    return plain(name if name.replace(".", "").isdigit() or ":" in name else name.partition(".")[0])


def quoted(text: str) -> str:
    return plain(" ".join(text.split()), _QUOTED)


def time_in(text: str) -> int | None:
    """Seconds into the year, by the writer's clock and zone. PyTorch prints no year."""
    match = next(filter(None, (pattern.search(text) for pattern in _TIMES)), None)
    if not match:
        return None
    month = int(match["month"]) if match["month"].isdigit() else _MONTHS.index(match["month"]) + 1
    day, hour, minute, second = map(int, match.group("day", "hour", "minute", "second"))
    try:
        moment = datetime(2000, month, day, hour, minute, second)
    except ValueError:
        return None
    return int((moment - datetime(2000, 1, 1)).total_seconds())


def clock_of(unix_time: float, *, local: bool = False) -> float:
    """What `time_in` gives for that moment, in a log that is in UTC or in this machine's zone."""
    moment = datetime.fromtimestamp(unix_time, None if local else UTC)
    return (moment.replace(year=2000, tzinfo=None) - datetime(2000, 1, 1)).total_seconds()


def unix_time_of(clock: float, now: float) -> float:
    """The last time that this machine's clock showed that."""
    shown = datetime(2000, 1, 1) + timedelta(seconds=clock)
    year = datetime.fromtimestamp(now + ZONES_S).year
    while True:
        with contextlib.suppress(ValueError):  # 29 February
            if (at := shown.replace(year=year).timestamp()) <= now + ZONES_S:
                return at
        year -= 1


def later_by(one: float, other: float) -> float:
    """Seconds by which one time is after another, across a new year too."""
    return (one - other + _YEAR_S / 2) % _YEAR_S - _YEAR_S / 2
