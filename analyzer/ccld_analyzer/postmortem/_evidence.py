"""What files tell of one attempt of one job. Readers write down what they read, and never who is to blame.

A `rank` is always global, and a `local_rank` always within a group. None, or an empty string, means that no file says.
A reader that must see every file before it can be sure, as of a restart or of whose line it has, keeps a `Draft`.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeVar, cast

WORLD = "0"  # PyTorch's name for the default group, in which a local rank is the global one
# A reader drops a line that gives a rank or a size beyond this.
MAX_RANKS = 1 << 17


class Call(NamedTuple):
    """A collective, as one member made it. Only what both of two members tell is compared."""

    function: str  # as its source spells it: ALLREDUCE, _ALLGATHER_BASE, nccl:all_to_all, COALESCED
    elements_in: int | None = None
    elements_out: int | None = None
    dtype: str = ""


class Transfer(NamedTuple):
    """A send or a receive that has not finished."""

    sending: bool
    peer: int | None = None  # a local rank
    number: int = 0  # as its source counts, which is not comparable between ranks
    started: bool | None = None
    order: int | None = None  # its place among all of its rank's operations, which only a dump tells


@dataclass(slots=True)
class Position:
    """Where a member stands in a group. Collectives are numbered from 1, so a log's -1 is 0 here.

    Where files differ, keep the highest count. The counts on a line about a SEND or a RECV are not of collectives:
    leave them out, and add a Transfer.
    """

    enqueued: int | None = None
    started: int | None = None
    completed: int | None = None
    calls: dict[int, Call] = field(default_factory=dict)  # by number; a few, near where it stopped
    transfers: list[Transfer] = field(default_factory=list)
    # The lowest collective that timed out or raised, or 0 for one whose number is not told. None for a rank that only
    # gave its counts, as on hearing of another's timeout.
    failed: int | None = None
    # For how long these counts are known to have stood still: a timeout's "ran for", or the time between two RAS
    # reports that agree. Without this or `failed` on some member, a difference may be a healthy job's snapshot.
    waited_s: float | None = None
    launches: dict[str, int] = field(default_factory=dict)  # RAS's counts by function; `enqueued` is their sum
    order: int | None = None  # of its first unfinished collective, as for a Transfer
    inside: bool = False  # it has an unfinished collective, whose number means nothing to the other members


@dataclass(slots=True)
class Group:
    """A process group, or one of NCCL's communicators."""

    key: str
    name: str = ""  # for people: default_pg, TENSOR_MODEL_PARALLEL_GROUP
    size: int | None = None
    members: dict[int, int] = field(default_factory=dict)  # ranks by local rank, as far as they are known
    positions: dict[int, Position] = field(default_factory=dict)  # by rank
    unplaced: dict[int, Position] = field(default_factory=dict)  # by local rank, where the rank is not known
    on_gpu: bool = True  # False for gloo

    def position(self, rank: int, local_rank: int | None = None) -> Position:
        if local_rank is not None:
            self.members[local_rank] = rank
        return self.positions.setdefault(rank, Position())


class Death(NamedTuple):
    """A process's end, by its traceback, its launcher or RAS. With no field set, it is known only to be gone."""

    signal: int = 0
    exit_code: int | None = None
    exception: str = ""  # the class, without its module: OutOfMemoryError, DistBackendError
    order: int = 0  # 0 for those that ended first, as torchrun's "Root Cause"; higher for later ones
    # It followed from another's fault: a watchdog's abort after a timeout, a peer's reset, the launcher's signal.
    second_hand: bool = False
    unsure: bool = False  # it was the first to go on its node, and may yet be a victim: a suspect at most
    line: str = ""  # the words that tell of it, to be quoted; at most 300 characters, as is every `line`


@dataclass(slots=True)
class Process:
    """A rank that some file shows. One that is only listed as a member of a group has none."""

    rank: int
    host: str | None = None
    pid: int | None = None
    gpu_index: int | None = None
    pci: str | None = None  # as 0000:3b:00.0, in lower case
    gpu_uuid: str | None = None
    death: Death | None = None
    unresponsive: bool = False  # RAS could not reach it, and has not declared it dead
    # It gave up connecting, and these are the ranks that it says it lacked, if it does: a store's timeout.
    joining: tuple[int, ...] | None = None
    stack: tuple[str, ...] = ()  # of its stuck or last call, innermost first
    remarks: list[str] = field(default_factory=list)  # a few whole sentences, shown if it is named: a stuck watchdog
    dumped: bool = False  # its Flight Recorder dump was read, so all of its groups are known
    hides_waits: bool = False  # even so, it may have been in an operation that the dump does not show


class Xid(NamedTuple):
    """It convicts the rank with that host and PCI address, or that pid. Any other is only reported."""

    code: int  # 79 also for a bare "fallen off the bus"
    pci: str
    host: str | None = None
    pid: int | None = None
    old: bool = False  # it is known not to be from the time of the failure
    undated: bool = False  # it, or the failure, has no time that the other's can be compared with
    late: bool = False  # it came soon after the job had failed, unless the clocks differ
    when: str = ""  # all that, in words
    line: str = ""


class LinkTrouble(Enum):
    RETRIES_EXCEEDED = auto()  # data went unacknowledged: a dead link, or a dead peer
    PORT_DOWN = auto()  # of the host that tells
    CLOSED_BY_PEER = auto()
    SIZE_MISMATCH = auto()  # "message truncated", "collective mismatch", gloo's preamble
    OTHER = auto()


class LinkError(NamedTuple):
    """One of NCCL's or gloo's warnings about a connection. Give each distinct one once."""

    trouble: LinkTrouble
    host: str | None = None
    rank: int | None = None
    peer_address: str = ""
    peer_host: str | None = None
    peer_rank: int | None = None
    device: str = ""  # mlx5_2
    line: str = ""


class Draft(Protocol):
    def fold(self, evidence: "Evidence") -> None:
        """Called once, after the last file and after the dumps have been folded in."""


_Draft = TypeVar("_Draft", bound=Draft)


class Unreadable(ValueError):
    """A reader may raise this to say why a file is skipped. It continues "skipped NAME: ", as "it is cut off"."""


@dataclass
class Evidence:
    job: str | None = None  # the scheduler's id or the launcher's run id
    attempt: int = 0  # the restarts before the attempt that is described. Attempts are never mixed.
    world_size: int | None = None  # only where a file says so
    operations: int = 0  # of all ranks, by their dumps
    failed_at: float | None = None  # Unix time of the start of the failure, by a log, whose year and zone are guessed
    dumps_span: tuple[float, float] | None = None  # Unix times of the dumps' last call, and of its timeout
    unread: str = ""  # a clause on dumps that were given, if none was of use
    ranks_guessed: bool = False  # the dumps' ranks are from numbers that may count something else
    unsure: bool = False  # ranks or majorities cannot be trusted, so culprits are only suspects. A caveat says why.
    moving: bool = False  # the dumps were taken while the job ran, so their unfinished operations mean nothing
    processes: dict[int, Process] = field(default_factory=dict)
    groups: dict[str, Group] = field(default_factory=dict)
    xids: list[Xid] = field(default_factory=list)
    link_errors: list[LinkError] = field(default_factory=list)
    # Whole sentences. Signs of a failure that fit nowhere above, so that the verdict is at least `undetermined`:
    symptoms: list[str] = field(default_factory=list)
    # What limits the verdict and how to do better, as that Ray has folded lines, or that an attempt was left out:
    caveats: list[str] = field(default_factory=list)
    drafts: dict[type, Draft] = field(default_factory=dict)

    def process(self, rank: int) -> Process:
        return self.processes.get(rank) or self.processes.setdefault(rank, Process(rank))

    def group(self, key: str) -> Group:
        """`key` is PyTorch's name for it (PG GUID), which dumps use too, so that the two add up.

        Where that is not told, make one that cannot be a name, as "ras:HASH" or "id:2". A key must never stand for two
        groups, and siblings share a PG ID: if they cannot be told apart, give each rank a key of its own.
        """
        return self.groups.get(key) or self.groups.setdefault(key, Group(key))

    def draft(self, kind: type[_Draft]) -> _Draft:
        """The one of that class, made at its first use."""
        if kind not in self.drafts:
            self.drafts[kind] = kind()
        return cast(_Draft, self.drafts[kind])
