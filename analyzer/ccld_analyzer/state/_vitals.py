"""A rank's running totals over the last minute or two: its steps, what kept it from running, and its links."""

import operator
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

_MOST_READINGS = 64


class Usage(NamedTuple):
    at: float
    collection_s: float
    run_queue_s: float  # ready to run with no core free; 0 where unknown


class Pace(NamedTuple):
    """Over whole optimizer steps."""

    at: float
    steps: int
    clock_s: float
    idle_s: float
    longest_operation_s: float  # of each step, as is the next
    longest_gap_s: float
    operations: int
    overlapping: int  # operations that the rank may have computed beside


class Sent(NamedTuple):
    at: float
    clock_s: float
    bytes: int
    busy_s: float  # with data in flight
    held_s: float  # of that, with no room at the receiver


class Ends(NamedTuple):
    """Of a TCP connection."""

    address: str
    port: int
    peer_address: str
    peer_port: int


class Neighbour(NamedTuple):
    """The other end of NCCL's network steps."""

    communicator: int  # the sender's own number for it
    peer: int  # a local rank


@dataclass(eq=False, slots=True)
class Flow:
    interface: str = ""
    readings: deque[Sent] = field(default_factory=lambda: deque(maxlen=_MOST_READINGS))
    best_rate: float = 0.0  # in bytes a second, the best that it has kept up


@dataclass(eq=False, slots=True)
class Vitals:
    """Each series is oldest first."""

    usage: deque[Usage] = field(default_factory=lambda: deque(maxlen=_MOST_READINGS))
    paces: deque[Pace] = field(default_factory=lambda: deque(maxlen=_MOST_READINGS))
    pace_reader: int = 0
    pinned_cores: int = 0  # that it may run on, if fewer than its host has
    flows: dict[Ends | Neighbour, Flow] = field(default_factory=dict)


_Reading = TypeVar("_Reading", Usage, Pace, Sent)


def growth(readings: deque[_Reading], span_s: float) -> _Reading | None:
    """How much each total, and `at`, grew in about the last `span_s` that there are readings of."""
    if len(readings) < 2:
        return None
    first, last = readings[-2], readings[-1]
    for reading in reversed(readings):
        if last.at - reading.at > span_s:
            break
        first = first if reading is last else reading
    return difference(first, last) if last.at > first.at else None


def difference(first: _Reading, last: _Reading) -> _Reading:
    return tuple.__new__(type(last), map(operator.sub, last, first))
