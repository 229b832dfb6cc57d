"""One attempt of a job: its ranks, and where each stands in each communicator.

Fields that end in `_at` are seconds on the clock of whoever feeds the state, never a rank's.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, IntFlag, auto
from typing import NamedTuple

from ._agreement import Agreement
from ._answers import Examination, Survey
from ._hardware import Gpu, Hardware
from ._history import History
from ._operations import Operation
from ._vitals import Vitals

# Agents report every second. After three missed reports, what we know of a rank is no longer the present.
STALE_AFTER_S = 3.5
DEFAULT_HANG_AFTER_S = 300.0
# A rank that stepped its optimizer this lately is still training, though it may be evaluating or saving.
STEPPING_S = 600.0


class Liveness(Enum):
    ALIVE = auto()
    STOPPED = auto()
    DEAD = auto()
    WITHDRAWN = auto()  # no longer reported, though it may be alive


class Ending(Enum):
    ABRUPT = auto()  # or none yet
    EXIT = auto()
    EXCEPTION = auto()
    SIGNAL = auto()  # a signal's handler raised the exception
    EXIT_WITH_HANDLER = auto()  # it handles SIGTERM, so it may have been told to exit


class Condition(IntFlag):
    NONE = 0
    CLOSED = 1
    CAPTURED = 2  # executions no longer follow calls
    UNTRUSTED = 4
    PEERS_LOST = 8
    CALLS_ONLY = 16  # no start or end of its operations is seen


class Pause(NamedTuple):
    """The quiet before one of a rank's moves."""

    seconds: float
    steps: int = 0  # the optimizer steps that it had made by then


class Exchanges(NamedTuple):
    """Sends to, and receives from, one peer."""

    sends: int = 0
    receives: int = 0
    sends_started: int = 0
    receives_started: int = 0


@dataclass(eq=False, slots=True)
class Member:
    rank: Rank = field(repr=False)
    communicator: Communicator = field(repr=False)
    local_rank: int
    number: int = 0  # the rank's own name for the communicator
    condition: Condition = Condition.NONE
    calls: int = 0
    settled_call: int = 0  # the highest call known to have completed
    submitted: int = 0
    started: int = 0
    completed: int = 0
    unseen: int = 0  # operations whose time is missing from the totals
    timed: int = 0
    pending: list[Operation] = field(default_factory=list)  # known only while the rank rests
    last_calls: dict[int, Operation] = field(default_factory=dict)
    peers: dict[int, Exchanges] = field(default_factory=dict)
    answered_call: int = 0  # the last of the calls that its agent was last asked for
    unseen_at: float = -math.inf
    exchanged_at: float = -math.inf


@dataclass(eq=False, slots=True)
class Communicator:
    id: int
    size: int
    name: str = ""
    gpu_clock: bool = False
    conditions_seen: Condition = Condition.NONE  # of any member
    members: dict[int, Member] = field(default_factory=dict)  # by local rank
    agreement: Agreement = field(default_factory=Agreement)
    history: History = field(init=False)

    def __post_init__(self) -> None:
        self.history = History(self.size)

    @property
    def label(self) -> str:
        return self.name or f"communicator {self.id:016x}"[:21]


@dataclass(eq=False, slots=True)
class Rank:
    number: int
    host: str | None = None
    pid: int | None = None
    gpu: Gpu | None = None
    born_at: float = 0.0
    heard_at: float = 0.0
    liveness: Liveness = Liveness.ALIVE
    liveness_at: float = 0.0
    ending: Ending = Ending.ABRUPT
    exception: str = ""
    signal: int = 0  # the one that killed it, where known
    exit_code: int | None = None
    finished: bool = False  # it has destroyed its world with no exception on its way
    let_down: bool = False  # a join or gloo's transport raised, though no operation may show it
    progress: int = -1
    quiet_s: float = 0.0  # for how long it had done nothing, when it was last heard from
    resting: bool = False  # its members' `pending` are complete
    unconfirmed: bool = False  # it may still be in its latest operation, whose end could not be seen
    joining: bool = False
    calling: bool = False
    joining_with: tuple[range, ...] = ()  # the members of the group that it is creating or first using
    incomplete: bool = False  # it has communicators that we do not see
    operations: int = 0
    joins: int = 0
    steps: int = 0
    stepped_at: float = -math.inf
    vitals: Vitals = field(default_factory=Vitals)
    # For each agent that has read its ring, by the first record read: the end of that stretch, and the records lost.
    readings: dict[int, tuple[int, int]] = field(default_factory=dict)
    pauses: deque[Pause] = field(default_factory=lambda: deque(maxlen=24))
    answers_requests: bool = False  # its agent does
    examination: Examination | None = None  # since it last moved, as is `survey`
    survey: Survey | None = None
    hardware: Hardware | None = None
    members: dict[int, Member] = field(default_factory=dict)

    @property
    def moved_at(self) -> float:
        return self.heard_at - self.quiet_s

    @property
    def dead(self) -> bool:
        return self.liveness is Liveness.DEAD

    @property
    def gone(self) -> bool:
        return self.liveness in (Liveness.DEAD, Liveness.WITHDRAWN)

    @property
    def failed(self) -> bool:
        pending = (operation for member in self.members.values() for operation in member.pending)
        return (self.dead and self.let_down) or any(operation.failed for operation in pending)

    @property
    def dropped_records(self) -> int:
        dropped = covered = 0
        for first, (end, lost) in sorted(self.readings.items()):
            dropped += lost + max(first - covered, 0)
            covered = max(covered, end)
        return dropped

    def silent(self, now: float) -> bool:
        return not self.dead and (self.liveness is Liveness.WITHDRAWN or now - self.heard_at > STALE_AFTER_S)


@dataclass(eq=False, slots=True)
class Job:
    key: str
    attempt: int = 0
    world_size: int | None = None
    hang_after_s: float = DEFAULT_HANG_AFTER_S
    local_world_size: int = 0  # its ranks on each node, by the launcher; 0 where unknown
    one_host: bool = False
    ranks: dict[int, Rank] = field(default_factory=dict)
    latecomers: dict[int, Rank] = field(default_factory=dict)  # processes that are to be ranks, and have no ring yet
    communicators: dict[int, Communicator] = field(default_factory=dict)

    def join(self, rank: Rank, number: int, communicator: Communicator, local_rank: int) -> Member:
        """Makes the rank a member of the job's communicator with that id. `number` is the rank's own name for it."""
        shared = self.communicators.setdefault(communicator.id, communicator)
        shared.name = communicator.name or shared.name
        if number not in rank.members:
            rank.members[number] = shared.members[local_rank] = Member(rank, shared, local_rank, number)
        return rank.members[number]

    def leave(self, rank: Rank, number: int) -> None:
        member = rank.members.pop(number, None)
        if member is not None and member.communicator.members.get(member.local_rank) is member:
            del member.communicator.members[member.local_rank]
            if not member.communicator.members:
                self.communicators.pop(member.communicator.id, None)
