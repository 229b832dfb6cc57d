"""What agents find out about a resting rank when they are asked."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


@dataclass(slots=True)
class Examination:
    received_at: float
    watched_s: float
    work: str = ""  # the latest sign of it, in words
    workless_s: float = 0.0  # the age of that sign
    stack: tuple[str, ...] = ()
    obstacle: str = ""
    in_kernel: bool = False


class Route(NamedTuple):
    communicator: int  # the rank's own number for it
    peer: int
    channel: int
    sending: bool


class Steps(NamedTuple):
    """NCCL's network steps on one route."""

    posted: int  # offered to the GPU, or receives posted
    moved: int  # accepted by the network, or arrived
    done: int
    peer_wait: bool = False


class StuckConnection(NamedTuple):
    address: str
    peer_address: str
    peer_port: int
    queued_bytes: int
    retries: int
    interface: str = ""


class GpuUse(Enum):
    """The share of time in which a rank's GPU runs any kernel."""

    UNKNOWN = "unknown"  # no reading, or none that is this rank's alone
    IDLE = "idle"
    BUSY = "busy"
    MIXED = "mixed"


@dataclass(slots=True)
class Survey:
    received_at: float
    watched_s: float = 0.0
    still_s: float = 0.0
    # Every resting rank is surveyed, and few are looked at, so these two are unpacked only then.
    routes: Callable[[], dict[Route, Steps]] = dict
    endpoints: Callable[[], dict[str, frozenset[int]]] | None = None  # ports by address; None if they are unknown
    stuck: tuple[StuckConnection, ...] = ()
    gpu_use: GpuUse = GpuUse.UNKNOWN
    gpu_use_s: float = 0.0  # for how long the survey has seen that use without a break
    gpu_readable: bool = False  # the agent has readings, or expects them in a moment
