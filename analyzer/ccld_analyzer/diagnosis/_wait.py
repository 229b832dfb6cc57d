"""One operation, or one group's creation, shared by the ranks that are in it."""

import functools
from dataclasses import dataclass, field

from ..state._job import Communicator, Rank
from ..state._operations import Operation


@dataclass(eq=False)
class Wait:
    communicator: Communicator | None  # None while there is no communicator yet
    anchor: str
    name: str
    operation: Operation | None = None  # as its first holder made it
    holders: list[Rank] = field(default_factory=list)
    absent: list[Rank] = field(default_factory=list)  # members that have not reached it
    halted: list[Rank] = field(default_factory=list)  # members that were stopped, killed or lost sight of inside it
    unknown: int = 0  # members of which nothing is known
    failed_on: list[Rank] = field(default_factory=list)
    blocked: set[Rank] = field(default_factory=set)  # holders that surely cannot go on until it ends
    queued: set[Rank] = field(default_factory=set)  # absent members that have submitted it to their GPU
    certain: bool = False  # it was seen to be running or to fail, and was not just called
    may_be_early: bool = False  # ranks post such an operation ahead of their peers, and go on without waiting
    joining: bool = False  # its holders are still connecting
    guessed: bool = False  # whom it needs is unknown, and `absent` are those that it might

    @property
    def title(self) -> str:
        return f"{self.name} of {self.communicator.label}" if self.communicator else self.name

    @functools.cached_property
    def waited_s(self) -> float:
        """By the agents' own reports, so that the analyzer's lag is never taken for a wait."""
        return max((rank.quiet_s for rank in self.holders if not rank.dead), default=0.0)

    @property
    def collective(self) -> bool:
        return self.operation is None or self.operation.collective
