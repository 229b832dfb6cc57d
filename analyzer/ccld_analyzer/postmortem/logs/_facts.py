"""What single lines say. Whose they are, and of which group, is settled only when all have been read."""

from typing import NamedTuple

from .._evidence import Call, LinkError
from ._prefixes import Origin


class GroupTag(NamedTuple):
    """From "[PG ID 2 PG GUID 9(name) Rank 3]"."""

    key: str
    name: str = ""
    bare: bool = False  # "[PG 5 Rank 3]": a PG ID in PyTorch 2.3, and a GUID from 2.4


class Failure(NamedTuple):
    """An operation that timed out, or that NCCL reported an error in."""

    rank: int | None
    local_rank: int
    group: GroupTag | None
    number: int  # 0 where it is not told
    call: Call
    waited_s: float | None
    task: int | None


class Counts(NamedTuple):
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
    """By TORCH_NCCL_DESYNC_DEBUG's report."""

    local_rank: int
    missed: int


class Victim(NamedTuple):
    """A rank that gave up waiting, in a group that the line does not name."""

    rank: int
    waited_s: float | None = None
    on_gpu: bool = True


class Witness(NamedTuple):
    """A rank that lived to see a timeout, so did not cause it by dying."""

    rank: int


class Joining(NamedTuple):
    rank: int
    lacked: tuple[int, ...]


class Sighting(NamedTuple):
    rank: int
    origin: Origin


class Seat(NamedTuple):
    """A process's place in one of NCCL's communicators."""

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
    second_hand: bool
    line: str


class Ended(NamedTuple):
    """A worker's end, by torchrun."""

    rank: int | None
    host: str | None
    pid: int
    status: int  # a signal's negative
    first: bool  # on its node
    line: str


class Told(NamedTuple):
    """A worker that torchrun or Slurm told to end."""

    pid: int


class Stack(NamedTuple):
    rank: int
    frames: tuple[str, ...]


class Remark(NamedTuple):
    rank: int
    sentence: str


class Link(NamedTuple):
    error: LinkError
    pid: int | None
    at: int | None
    healed: bool = False  # the port is active again


class Symptom(NamedTuple):
    sentence: str


class WorldSize(NamedTuple):
    size: int


class Folded(NamedTuple):
    """Ray has printed one line for those of several workers."""

    traceback: bool
