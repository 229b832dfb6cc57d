"""The health of a host's GPUs and network ports."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


class Gpu(NamedTuple):
    uuid: str
    number: int
    pci: str


class GpuEventKind(Enum):
    XID = auto()
    ECC = auto()
    LOST = auto()
    NVLINK_DOWN = auto()
    RECOVERY_ACTION = auto()
    RESET_REQUIRED = auto()


class GpuEvent(NamedTuple):
    kind: GpuEventKind
    value: int  # the Xid, the count of uncorrectable errors, the link's number, or NVML's number for the action
    at: float
    undated: bool = False  # it was there at the agent's first poll, so it may be older than `at`


@dataclass(frozen=True, slots=True)
class GpuHealth:
    gpu: Gpu
    events: tuple[GpuEvent, ...] = ()
    sm_mhz: int = 0  # 0 where unknown, as for the next three
    max_sm_mhz: int = 0
    pcie_width: int = 0
    max_pcie_width: int = 0
    throttle_reasons: int = 0
    unresponsive: bool = False


@dataclass(frozen=True, slots=True)
class Port:
    name: str
    state: str
    down_at: float = -math.inf
    errors: tuple[tuple[str, int], ...] = ()
    errors_at: float = -math.inf


@dataclass(eq=False)
class Hardware:
    """The health of one host, shared by all of its ranks."""

    gpus: list[GpuHealth] = field(default_factory=list)
    ports: list[Port] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by collector
    eventful: bool = True  # False only if none of `gpus` has an event
