"""One operation, or one group's creation, shared by the ranks that are in it."""

from dataclasses import dataclass, field

from ..state.operations import Operation
from ..state.ranks import Communicator, Rank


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
    certain: bool = False  # it was seen to be running or to fail, and was not just called
    may_be_early: bool = False  # ranks post such an operation ahead of their peers, and go on without waiting
    joining: bool = False  # its holders are still connecting
    guessed: bool = False  # whom it needs is unknown, and `absent` are those that it might
    waited_s: float = 0.0  # by the agents' own reports, so that the analyzer's lag is never taken for a wait
    row: int = -1  # in its graph

    @property
    def title(self) -> str:
        return f"{self.name} of {self.communicator.label}" if self.communicator else self.name

    @property
    def collective(self) -> bool:
        return self.operation is None or self.operation.collective
