"""What the rules ask agents to find out. Ranks are given by number."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Awaited(NamedTuple):
    """How long a rank has kept others waiting, and whether that is long enough to be learned as a pause."""

    seconds: float
    is_pause: bool


@dataclass
class Requests:
    examine: set[int] = field(default_factory=set)  # for stacks and signs of work
    survey: set[int] = field(default_factory=set)  # for network traffic and GPU use
    awaited: dict[int, Awaited] = field(default_factory=dict)  # those of `examine` whose pauses may be learned
    # Each entry asks for a range of calls: (rank, its number for the communicator, after this call, up to this call).
    calls: list[tuple[int, int, int, int]] = field(default_factory=list)
    search: set[int] = field(default_factory=set)  # for the processes of ranks that have no ring yet
    starters: bool = False  # for stacks and signs of work of all its processes, while none has a ring
