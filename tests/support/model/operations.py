"""Operations, how they meet their counterparts on other ranks, and what a rank's ring keeps of them."""

from collections import Counter, deque
from dataclasses import dataclass, field

from ccld.simulation.cluster.calls import hash_term

from .programs import SEND, Call

DEFERRED, ASYNCHRONOUS = 32, 64


@dataclass(eq=False, slots=True)
class Meeting:
    """One operation, as all of its ranks share it."""

    ranks: tuple[int, ...]
    arrived: dict[int, Call] = field(default_factory=dict)
    holders: tuple[int, ...] = ()  # arrived and then halted, so that it cannot finish
    done: bool = False

    @property
    def awaited(self):
        return {rank for rank in self.ranks if rank not in self.arrived}.union(self.holders)


@dataclass(eq=False, slots=True)
class Operation:
    member: "Member"
    call: Call
    sequence: int  # among the communicator's collectives, or for this peer and direction
    flags: int = 0
    started: bool = False
    meeting: Meeting | None = None

    def meeting_place(self):
        """What its counterparts agree on, and their ranks."""
        communicator = self.member.communicator
        if self.call.collective:
            return (communicator.id, self.sequence), communicator.ranks
        ends = communicator.ranks[self.member.local_rank], communicator.ranks[self.call.peer]
        return (communicator.id, self.sequence, ends if self.call.function == SEND else ends[::-1]), ends


@dataclass(eq=False, slots=True)
class Kernel:
    operations: list[Operation]
    ready: bool  # the computation before it is over
    finished: bool = False


class Member:
    """A rank's part in one communicator."""

    def __init__(self, number, communicator, rank):
        self.number, self.communicator, self.local_rank = number, communicator, communicator.ranks.index(rank)
        self.stream = deque()
        self.calls, self.hashes = [], []
        self.started = self.completed = self.finished = 0
        self.posted, self.posted_started = Counter(), Counter()  # by peer and function

    def submit(self, call):
        if not call.collective:
            self.posted[call.peer, call.function] += 1
            return Operation(self, call, self.posted[call.peer, call.function])
        self.calls.append(call)
        self.hashes.append(((self.hashes[-1] if self.hashes else 0) + hash_term(call, len(self.calls))) % 2**64)
        return Operation(self, call, len(self.calls))

    def start(self, operation):
        operation.started = True
        if operation.call.collective:
            self.started = operation.sequence
        else:
            self.posted_started[operation.call.peer, operation.call.function] = operation.sequence

    def finish(self, operation):
        self.finished += 1
        if operation.call.collective:
            self.completed = operation.sequence
