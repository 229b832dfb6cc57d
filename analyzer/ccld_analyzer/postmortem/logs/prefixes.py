"""The prefixes that launchers, log collectors and PyTorch put before a line, which show who wrote it."""

import re
from typing import NamedTuple

from ...schema.text import plain
from ..evidence import MAX_RANKS

_MAX_QUOTE = 300
# 2026-03-09T10:15:02.123Z | ...
_STAMP = r"(?:\d{4}-\d\d-\d\d[T ][\d:.,+-]{8,30}Z?[ |\t]+)?"
_LABEL = re.compile(
    _STAMP + r"\s*(?:"
    r"(?P<task>\d{1,6}):\s"  # srun -l:  3: ...
    r"|\[\d+,(?P<mpi>\d{1,6})\]<std(?:out|err)>:"  # mpirun --tag-output: [1,11]<stdout>:...
    r"|\[pod/(?P<pod>[\w.-]{1,253})/[\w.-]+\]\s"  # kubectl logs --prefix: [pod/trainer-1/main] ...
    # pdsh: node-a: ... A host must have a digit or a hyphen, or "stderr: " and "error: " would match.
    r"|(?P<host>\d+\.\d+\.\d+\.\d+|(?=[a-z]+[\d-])[a-z][a-z\d._-]{1,252}):\s"
    # A progress bar's label is not a host: epoch-3:  45%|####   | or epoch-3: 45it [00:10, ...
    r"(?!\s*(?:\d+%\||[\d.]+[A-Za-z]+ \[\d+:\d\d))"
    r")",
    re.ASCII,
)
# Ray: (Worker pid=4321, ip=10.0.0.5) ...
_RAY = re.compile(r" pid=(?P<pid>\d{1,9})(?:, ip=(?P<host>[\da-f.:]{1,45}))?\)\s", re.ASCII)
# PyTorch's excepthook: [rank11]: ... torchrun's own "[rank3]:" is a local rank; it comes earlier and has no space.
EXCEPTHOOK = re.compile(r"\[rank(\d{1,6})\]: (?!.*\[rank\d+\]: )(.*)", re.ASCII)


class Origin(NamedTuple):
    """The writer of a line, from its launcher's prefix. No field is a global rank: a task may be a whole host."""

    label: str = ""  # the same on all lines of one process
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


def excepthook_rank(text: str) -> int | None:
    """Return the global rank in the "[rank11]: " that PyTorch puts before an exception's message, if there is one."""
    match = EXCEPTHOOK.search(text)
    return int(match[1]) if match and int(match[1]) < MAX_RANKS and not match[2].startswith(" ") else None


def short_host(name: str) -> str:
    """Return a host's name up to its first dot, as NCCL prints it and torchrun does not. An address is kept whole."""
    return plain(name if name.replace(".", "").isdigit() or ":" in name else name.partition(".")[0])


def quoted(text: str) -> str:
    """Return text from a file as one short line that is safe to print."""
    return plain(" ".join(text.split()), _MAX_QUOTE)
