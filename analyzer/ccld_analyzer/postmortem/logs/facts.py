"""The facts that log lines give. Their ranks and groups are settled later, when all logs have been read.

To add a type of fact, define it here, return it from a pattern, and use `attempt.all(TheType)` in processes.py or
groups.py. A fact replaces an earlier one with the same type and first field, unless `record` gives another key.
"""

from typing import Any, NamedTuple

from ..evidence import Call, LinkError, LinkTrouble, Xid
from .prefixes import Origin
from .timeline import Timeline

Fact = tuple[Any, ...]


class GroupTag(NamedTuple):
    """The group in a watchdog's prefix, such as "[PG ID 2 PG GUID 9(name) Rank 3]"."""

    key: str
    name: str = ""
    bare: bool = False  # "[PG 5 Rank 3]": the number is a PG ID in PyTorch 2.3, and a GUID from 2.4


class Failure(NamedTuple):
    """An operation that timed out, or in which NCCL reported an error."""

    rank: int | None
    local_rank: int
    group: GroupTag | None
    number: int  # 0 if the line has none
    call: Call
    waited_s: float | None
    task: int | None


class Counts(NamedTuple):
    """The numbers of a rank's last failed, enqueued, started and completed operations in one group."""

    rank: int | None
    local_rank: int
    group: GroupTag
    failed: int | None
    enqueued: int
    started: int | None
    completed: int | None


class Membership(NamedTuple):
    rank: int
    local_rank: int
    group: GroupTag
    size: int | None


class Laggard(NamedTuple):
    """A member that had not entered a collective, according to the report of TORCH_NCCL_DESYNC_DEBUG."""

    local_rank: int
    missed: int


class Victim(NamedTuple):
    """A rank that gave up waiting, in a group that the line does not name."""

    rank: int
    waited_s: float | None = None
    on_gpu: bool = True


class SawTimeout(NamedTuple):
    """A rank that was alive at a timeout, so its death cannot have caused that timeout."""

    rank: int


class Joining(NamedTuple):
    """A rank that timed out while connecting to the others."""

    rank: int
    awaited: tuple[int, ...]


class RankOrigin(NamedTuple):
    rank: int
    origin: Origin


class NcclMember(NamedTuple):
    """A process's place in an NCCL communicator, and its GPU."""

    size: int
    local_rank: int
    host: str
    pid: int
    gpu_index: int
    pci: str


class Address(NamedTuple):
    address: str
    host: str


class Raised(NamedTuple):
    rank: int
    exception: str
    secondary: bool  # caused by another rank or by the launcher
    line: str


class WorkerExit(NamedTuple):
    """The end of a worker, as torchrun reports it."""

    rank: int | None
    host: str | None
    pid: int
    status: int  # negative for a signal
    first: bool  # on its host
    line: str
    at: int | None
    launcher: tuple[str, str] = ("", "")  # torchrun's label and pid, for an exit with no rank


class Signalled(NamedTuple):
    """A worker that torchrun or Slurm has told to end."""

    pid: int


class Cancelled(NamedTuple):
    """Slurm has signalled every process of the job."""


class Launch(NamedTuple):
    """A line that is printed as ranks start."""

    restarts: int = 0


class Stack(NamedTuple):
    rank: int
    frames: tuple[str, ...]


class Remark(NamedTuple):
    sentence: str
    rank: int


class Link(NamedTuple):
    error: LinkError
    pid: int | None
    at: int | None
    recovered: bool = False  # the port is active again


class Symptom(NamedTuple):
    """A sign of failure that cannot be traced to a rank. One of each `kind` is quoted in the diagnosis."""

    kind: str
    sentence: str
    keep_first: bool = False  # otherwise the last is kept


class WorldSize(NamedTuple):
    size: int


class Deduplicated(NamedTuple):
    """Ray has printed one line in place of the lines of several workers."""

    traceback: bool


class Flag(NamedTuple):
    """A name for the attempt's `marks`, such as "subgroups". A flag alone does not make a file useful."""

    name: str


class DriverError(NamedTuple):
    xid: Xid  # its code is 0 for an error that is not a GPU's Xid
    at: int | None


class DriverLoaded(NamedTuple):
    host: str | None


class GpuUuid(NamedTuple):
    host: str | None
    pci: str
    uuid: str


def record(fact: Fact, timeline: Timeline) -> None:
    """Add a fact to a file's timeline. The types listed here also start, end or identify an attempt."""
    match fact:
        case Flag(name):
            timeline.piece.mark(name, True)
        case Cancelled():
            timeline.cancelled = True
        case Launch(restarts):
            timeline.launch()
            # Each host counts its own restarts, so the count cannot separate attempts.
            timeline.piece.restarts = max(timeline.piece.restarts, restarts)
        case Address():
            timeline.launch()
            timeline.note(fact, fact)
        case NcclMember():
            _record_member(fact, timeline)
        case WorldSize(size):
            timeline.mark("world size", size)
            timeline.note(fact)
        case Laggard():
            timeline.fail()
            timeline.note(fact, fact)
        case Symptom(kind, _, keep_first):
            timeline.fail()
            if not keep_first or timeline.piece.get(Symptom, kind) is None:
                timeline.note(fact)
        case Link(error, pid, at, recovered):
            if error.trouble in (LinkTrouble.RETRIES_EXCEEDED, LinkTrouble.SIZE_MISMATCH):
                timeline.fail(at, death=True)
            key = error._replace(line=""), pid
            if link := timeline.piece.get(Link, key) if recovered else fact:
                timeline.note(link._replace(recovered=recovered), key)
        case WorkerExit():
            _record_exit(fact, timeline)
        case DriverError(xid, at):
            timeline.kernel.add_error(timeline.file, xid, at)
        case DriverLoaded(host):
            timeline.kernel.add_load(timeline.file, host)
        case GpuUuid(host, pci, uuid):
            timeline.kernel.add_uuid(timeline.file, host, pci, uuid)
        case _:
            timeline.note(fact)


def _record_exit(exit: WorkerExit, timeline: Timeline) -> None:
    """Record a worker's end. In each attempt, a torchrun names one worker as the first to fail, in its last lines."""
    if exit.rank is not None:
        timeline.mark(("pid", exit.rank), exit.pid)
    elif any(exit.launcher):
        # Launchers in containers share a pid, so the count of final reports is part of the key.
        timeline.piece.mark((timeline.file, exit.launcher, timeline.torchrun_reports), exit.pid)
    timeline.fail(exit.at, death=True)
    timeline.note(exit, (exit.launcher[0], exit.pid) if exit.rank is None else exit.rank)
    if timeline.cancelled:
        timeline.note(Signalled(exit.pid))
    if exit.first:
        timeline.torchrun_reports += exit.rank is not None
        timeline.cut()


def _record_member(member: NcclMember, timeline: Timeline) -> None:
    """Keep only members of the largest communicator, which may be the world. A large job's rank has a dozen others."""
    timeline.launch()
    size = member.size
    largest = timeline.largest_communicator if timeline.piece.has(NcclMember) else size
    if 1 < min(size, largest) < max(size, largest):
        timeline.piece.mark("subgroups", True)
    timeline.largest_communicator = max(largest, size)
    if size >= largest:
        timeline.mark(key := (member.host, member.pci, size, member.local_rank), member.pid)
        timeline.note(member, key)
