"""A job's ranks. Fields that end in `_at` are seconds on the clock of whoever feeds the state, never a rank's."""

from __future__ import annotations

import math
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from ccld_proto import tables

from .agreement import Divergence
from .answers import Examination, Survey
from .columns import Cell, Column, Table, column, picked
from .hardware import Gpu, Hardware
from .history import NO_HISTORY, Cohort, History
from .members import LOCAL_RANK_BITS, Condition, Exchanges, Members
from .operations import CALL, PENDING, Operation, operations
from .series import Readings, Series
from .vitals import MAX_READINGS, Ends, Flow, Neighbour, Pace, Usage

# Agents report every second. After three missed reports, what we know of a rank is no longer the present.
STALE_AFTER_S = 3.5
# A rank that stepped its optimizer this lately is still training, though it may be evaluating or saving.
STEPPING_S = 600.0
# A rank's communicators are found by so many low bits of its numbers for them, and the few that collide by a search.
NUMBERS_INDEXED = 32
_PAUSES_KEPT = 24


class Liveness(IntEnum):
    ALIVE = 0
    STOPPED = 1
    DEAD = 2
    WITHDRAWN = 3  # no longer reported, though it may be alive


class Ending(Enum):
    ABRUPT = auto()  # or none yet
    EXIT = auto()
    EXCEPTION = auto()
    SIGNAL = auto()  # a signal's handler raised the exception
    EXIT_WITH_HANDLER = auto()  # it handles SIGTERM, so it may have been told to exit


class Pause(NamedTuple):
    """The quiet before one of a rank's moves."""

    seconds: float
    steps: int = 0  # the optimizer steps that it had made by then


class _Latest(Table):
    """Each rank's latest row of one declared table."""

    received_at = column(np.float64, -math.inf)

    def __init__(self, declared: tables.Table) -> None:
        self.values = column(declared.layout)
        super().__init__()


class Ranks(Table):
    """In the order in which they were first heard of."""

    number = column(np.int32)
    host = column(np.int32)  # equal for the ranks of one host
    received_at = column(np.float64)
    liveness = column(np.int8)
    liveness_at = column(np.float64)
    ending = column(np.uint8)  # as its agent last coded it
    finished = column(bool)  # it has destroyed its world with no exception on its way
    transport_failed = column(bool)  # a join or gloo's transport raised, though no operation may show it
    progress = column(np.int64, -1)
    quiet_s = column(np.float64)  # for how long it had done nothing, when it was last heard from
    resting = column(bool)  # its pending operations are known, as are the next three
    running = column(np.int32)  # how many of them have started, and may hold it
    unstarted = column(bool)
    failing = column(bool)
    unconfirmed = column(bool)  # it may still be in its latest operation, whose end could not be seen
    joining = column(bool)
    calling = column(bool)
    incomplete = column(bool)  # it has communicators that we do not see
    bypasses = column(bool)  # its GPU may wait for other ranks in kernels that are not NCCL's
    timed_out = column(bool)  # PyTorch's watchdog has given up on one of its operations
    overflowed = column(bool)  # for lack of room here
    operations = column(np.int64)
    joins = column(np.int64)
    steps = column(np.int64)
    stepped_at = column(np.float64, -math.inf)
    answers_requests = column(bool)  # its agent does
    own_agent = column(bool)  # its agent is part of the job, and may be paused with it
    resumed_at = column(np.float64, -math.inf)  # when it was last heard to go on after a pause
    pinned_cores = column(np.int64)  # that it may run on, if fewer than its host has
    pace_reader = column(np.int64)
    # The stretch of its ring that the latest agent has read, and the records lost there; and those lost in all.
    reading = column(np.int64, shape=(3,))
    dropped_records = column(np.int64)
    member = column(np.int32, -1, (NUMBERS_INDEXED,))

    def __init__(self) -> None:
        super().__init__()
        self.views: list[Rank] = []
        self.pauses = Series(_PAUSES_KEPT, len(Pause._fields), Pause._make)
        self.usage = Series(MAX_READINGS, len(Usage._fields), Usage._make)
        self.paces = Series(MAX_READINGS, len(Pace._fields), Pace._make)
        self.declared: dict[tables.Table, _Latest] = {}

    def add(self, number: int, host: str | None = None, pid: int | None = None, gpu: Gpu | None = None) -> Rank:
        for series in (self.pauses, self.usage, self.paces):
            series.extend(1)
        row = self.extend(1)
        self.number[row] = number
        self.views.append(Rank(self, row, number, host, pid, gpu))
        return self.views[row]

    def set_latest(self, declared: tables.Table, rows: Column, values: Column, received_at: Column | float) -> None:
        """Store rows of a declared table as the latest values of the ranks in `rows`."""
        if (latest := self.declared.get(declared)) is None:
            latest = self.declared[declared] = _Latest(declared)
        latest.extend(len(self) - len(latest))
        latest.values[rows], latest.received_at[rows] = values, received_at

    def at(self, rows: Column) -> list[Rank]:
        return picked(self.views, rows)

    @property
    def dead(self) -> Column:
        return np.asarray(self.liveness == _DEAD)

    @property
    def gone(self) -> Column:
        return self.liveness >= _DEAD

    @property
    def stopped(self) -> Column:
        return np.asarray(self.liveness == _STOPPED)

    @property
    def failed(self) -> Column:
        return np.asarray((self.dead & self.transport_failed) | (self.resting & self.failing) | self.timed_out)

    def silent(self, now: float) -> Column:
        return np.asarray(~self.dead & ((self.liveness == _WITHDRAWN) | (now - self.received_at > STALE_AFTER_S)))


# numpy is slow to compare with an enum's member.
_STOPPED, _DEAD, _WITHDRAWN = int(Liveness.STOPPED), int(Liveness.DEAD), int(Liveness.WITHDRAWN)


class Rank:
    __slots__ = (
        *("table", "row", "number", "host", "pid", "gpu", "born_at", "ending", "exception", "signal", "exit_code"),
        *("tenant", "host_root", "joining_with", "readings", "examination", "survey", "hardware", "members", "flows"),
        *("has_number", "pending_rows", "active_rows", "call_rows"),
    )
    received_at = Cell[float]()
    liveness = Cell(Liveness)
    liveness_at = Cell[float]()
    finished = Cell[bool]()
    transport_failed = Cell[bool]()
    progress = Cell[int]()
    quiet_s = Cell[float]()
    resting = Cell[bool]()
    unstarted = Cell[bool]()
    unconfirmed = Cell[bool]()
    joining = Cell[bool]()
    calling = Cell[bool]()
    incomplete = Cell[bool]()
    bypasses = Cell[bool]()
    operations = Cell[int]()
    joins = Cell[int]()
    steps = Cell[int]()
    stepped_at = Cell[float]()
    answers_requests = Cell[bool]()
    pinned_cores = Cell[int]()
    pace_reader = Cell[int]()
    dropped_records = Cell[int]()

    def __init__(
        self,
        table: Ranks,
        row: int,
        number: int,
        host: str | None = None,
        pid: int | None = None,
        gpu: Gpu | None = None,
    ) -> None:
        self.table, self.row, self.number, self.host, self.pid, self.gpu = table, row, number, host, pid, gpu
        self.has_number = True  # False if the evidence does not say which rank this is; `number` is then only a key
        self.born_at = 0.0
        self.tenant, self.host_root = "", False  # whose process it is, by its agent; empty where unknown
        self.ending, self.exception = Ending.ABRUPT, ""
        self.signal = 0  # the one that killed it, where known
        self.exit_code: int | None = None
        self.joining_with: tuple[range, ...] = ()  # the members of the group that it is creating or first using
        # For each other agent that has read its ring, by the first record read: where it ended, and the records lost.
        self.readings: dict[int, tuple[int, int]] = {}
        self.examination: Examination | None = None  # since it last moved, as is `survey`
        self.survey: Survey | None = None
        self.hardware: Hardware | None = None
        self.members: dict[int, Member] = {}
        self.flows: dict[Ends | Neighbour, Flow] = {}
        # Packed: its pending operations, those of them that have started or failed and may hold it, and its last calls.
        self.pending_rows = self.active_rows = self.call_rows = b""

    def __repr__(self) -> str:
        return f"Rank({self.number})"

    @property
    def pauses(self) -> Readings[Pause]:
        return self.table.pauses.of(self.row)

    @property
    def usage(self) -> Readings[Usage]:
        return self.table.usage.of(self.row)

    @property
    def paces(self) -> Readings[Pace]:
        return self.table.paces.of(self.row)

    @property
    def moved_at(self) -> float:
        return self.received_at - self.quiet_s

    @property
    def dead(self) -> bool:
        return bool(self.table.liveness.item(self.row) == _DEAD)

    @property
    def gone(self) -> bool:
        return bool(self.table.liveness.item(self.row) >= _DEAD)

    @property
    def failed(self) -> bool:
        failing = self.resting and self.table.failing.item(self.row)
        return bool((self.dead and self.transport_failed) or failing or self.table.timed_out.item(self.row))

    @property
    def has_closed_all(self) -> bool:
        """Of its communicators."""
        return all(member.closed for member in self.members.values())

    @property
    def running(self) -> list[Operation]:
        """Its operations that have started, and that it has not put off waiting for."""
        rows = np.frombuffer(self.active_rows if self.resting else b"", PENDING)
        return [operation for operation in operations(rows) if operation.started]

    def latest(self, declared: tables.Table) -> dict[str, float] | None:
        """Return the rank's latest values in a declared table by column, with `received_at`; or None if it has none."""
        latest = self.table.declared.get(declared)
        if latest is None or self.row >= len(latest) or latest.received_at[self.row] == -math.inf:
            return None
        values = dict(zip(declared.columns, latest.values.item(self.row), strict=False))
        return values | {"received_at": latest.received_at.item(self.row)}

    def member_row(self, number: int) -> int:
        """Return the rank's row in the table of members, for the communicator that it calls `number`."""
        return self.members[number].row

    def silent(self, now: float) -> bool:
        liveness = self.table.liveness.item(self.row)
        return bool(liveness != _DEAD and (liveness == _WITHDRAWN or now - self.received_at > STALE_AFTER_S))


class Communicators(Table):
    """A row that has no members is free for another communicator of the same size."""

    first = column(np.int64)  # of its rows among the members
    size = column(np.int64)
    present = column(np.int64)  # members that are known
    gpu_clock = column(bool)
    conditions_seen = column(np.uint8)  # of any member
    compared = column(np.int64)  # the last call whose hash all members have reported
    contested = column(np.int64)  # the last call that two members may have made differently
    rooted = column(np.int64)  # the last call that is known to have had a root
    diverged = column(bool)
    # If the hook follows it: the fewest calls of a resting member, and since when another has made more than that.
    led_from = column(np.int64)
    led_since = column(np.float64, math.inf)
    sampled = column(np.int64)  # the last operation whose timing all members have reported
    accounted = column(np.int64)  # the last that all members have sampled for the accounts
    history = column(np.int32, -1)  # its row in the cohort of its size

    def __init__(self) -> None:
        super().__init__()
        self.views: list[Communicator] = []
        self.cohorts: dict[int, Cohort] = {}

    def at(self, rows: Column) -> list[Communicator]:
        return picked(self.views, rows)

    def over(self, function: np.ufunc, by_member: Column) -> Column:
        """For each, as by np.minimum."""
        return np.asarray(function.reduceat(by_member, self.first))


class Communicator:
    __slots__ = ("divergences", "gpu_clock", "id", "members", "name", "row", "size", "table")
    conditions_seen = Cell(Condition)
    compared = Cell[int]()

    def __init__(self, table: Communicators, row: int, id: int, size: int, gpu_clock: bool) -> None:
        self.table, self.row, self.id, self.size, self.gpu_clock, self.name = table, row, id, size, gpu_clock, ""
        self.members: dict[int, Member] = {}  # by local rank
        self.divergences: list[Divergence] = []

    def __repr__(self) -> str:
        return f"Communicator({self.label!r})"

    @property
    def label(self) -> str:
        return self.name or f"communicator {self.id:016x}"[:21]

    @property
    def history(self) -> History:
        row = self.table.history.item(self.row)
        # Findings are remembered, and may name one whose row has passed to another.
        return History(self.table.cohorts[self.size], row) if row >= 0 and self.members else NO_HISTORY


class Member:
    __slots__ = ("communicator", "local_rank", "number", "rank", "row", "table")
    condition = Cell(Condition)
    calls = Cell[int]()
    settled_call = Cell[int]()
    submitted = Cell[int]()
    started = Cell[int]()
    completed = Cell[int]()
    unseen = Cell[int]()
    timed = Cell[int]()
    answered_call = Cell[int]()
    unseen_at = Cell[float]()
    exchanged_at = Cell[float]()

    def __init__(
        self, table: Members, row: int, rank: Rank, communicator: Communicator, local_rank: int, number: int
    ) -> None:
        self.table, self.row, self.rank, self.communicator = table, row, rank, communicator
        self.local_rank, self.number = local_rank, number

    @property
    def closed(self) -> bool:
        return Condition.CLOSED in self.condition

    @property
    def followed(self) -> bool:
        return Condition.FOLLOWED in self.condition

    @property
    def on_device(self) -> bool:
        """Its operations run on the rank's GPU, whether or not they are timed there."""
        return self.communicator.gpu_clock or Condition.CALLS_ONLY in self.condition

    @property
    def pending(self) -> list[Operation]:
        """Known only while the rank rests."""
        if not (self.rank.resting and self.table.has_pending.item(self.row)):
            return []
        rows = np.frombuffer(self.rank.pending_rows, PENDING)
        return list(operations(rows[rows["communicator"] == self.number]))

    @property
    def last_calls(self) -> dict[int, Operation]:
        rows = np.frombuffer(self.rank.call_rows, CALL)
        return {one.call: one for one in operations(rows[rows["communicator"] == self.number])}

    def last_call(self, call: int) -> Operation | None:
        rows = np.frombuffer(self.rank.call_rows, CALL)
        return next(operations(rows[(rows["call"] == call) & (rows["communicator"] == self.number)][-1:]), None)

    @property
    def peers(self) -> dict[int, Exchanges]:
        peers = self.table.peers
        own = peers.of(self.row)
        local_ranks = (peers.key[own] - (self.row << LOCAL_RANK_BITS)).tolist()
        return dict(zip(local_ranks, map(Exchanges._make, peers.counts[own].tolist()), strict=True))


_UNHEARD = Ranks().add(0).table
_UNHEARD.received_at[0] = -math.inf


def unheard(number: int) -> Rank:
    """A rank of which nothing is known. All such share one row, which is only to be read."""
    return Rank(_UNHEARD, 0, number)
