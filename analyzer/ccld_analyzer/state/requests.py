"""What the engine would like to know. Ranks are by number."""

from dataclasses import dataclass, field


@dataclass
class Requests:
    examine: set[int] = field(default_factory=set)
    survey: set[int] = field(default_factory=set)
    # A rank, its own number for a communicator, and the calls after one and up to another.
    calls: list[tuple[int, int, int, int]] = field(default_factory=list)
    search: set[int] = field(default_factory=set)
