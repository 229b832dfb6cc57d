"""What the rules ask agents to find out. Ranks are given by number."""

from dataclasses import dataclass, field


@dataclass
class Requests:
    examine: set[int] = field(default_factory=set)  # for stacks and signs of work
    survey: set[int] = field(default_factory=set)  # for network traffic and GPU use
    # Each entry asks for a range of calls: (rank, its number for the communicator, after this call, up to this call).
    calls: list[tuple[int, int, int, int]] = field(default_factory=list)
    search: set[int] = field(default_factory=set)  # for the processes of ranks that have no ring yet
    starters: bool = False  # for stacks and signs of work of all its processes, while none has a ring
