"""A job's ranks, its communicators, and the members that link them. They share a module because they form a cycle.

A rank is "quiet" once its agent has sent its standstill: its unfinished operations and its last calls.
"""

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
from .members import Condition, Members
from .operations import CALL, PENDING, Operation, operations
from .past import Past
from .series import Readings, Series
from .vitals import MAX_READINGS, Ends, Flow, Neighbour, Pace, Tokens, Usage

# Agents report every second. After three missed reports, a rank's state is out of date.
STALE_AFTER_S = 3.5
# A rank that stepped its optimizer this recently is still training, though it may be evaluating or saving.
STEPPING_S = 600.0
# A rank's communicators are indexed by their numbers modulo this. The few that collide are found by a search.
NUMBERS_INDEXED = 32
_PAUSES_KEPT = 24


class Liveness(IntEnum):
    ALIVE = 0
    STOPPED = 1
    DEAD = 2
    WITHDRAWN = 3  # no longer reported, though the process may be alive


class Ending(Enum):
    ABRUPT = auto()  # killed, or still running
    EXIT = auto()
    EXCEPTION = auto()
    SIGNAL = auto()  # a signal's handler raised the exception
    EXIT_WITH_HANDLER = auto()  # the rank handles SIGTERM, which may be why it exited


class Losses(NamedTuple):
    """The death of a DataLoader's worker, and whether the OOM killer had just struck in the rank's cgroup."""

    worker_pid: int = 0  # 0 if no worker died
    worker_status: int = 0  # its exit status, or minus its signal
    oom_kill: bool = False


class Pause(NamedTuple):
    """A past period in which a rank made no progress."""

    seconds: float
    steps: int = 0  # the optimizer steps that it had made by then


class _Latest(Table):
    """Each rank's latest values from one collector's table (a ccld_proto.tables.Table)."""

    received_at = column(np.float64, -math.inf)

    def __init__(self, declared: tables.Table) -> None:
        self.values = column(declared.layout)
        super().__init__()


class Ranks(Table):
    """The table of a job's ranks, in the order in which they were first reported."""

    number = column(np.int32)
    host = column(np.int32)  # equal for the ranks of one host
    received_at = column(np.float64)
    liveness = column(np.int8)
    liveness_at = column(np.float64)
    ending = column(np.uint8)  # the protocol's code, as last reported
    finished = column(bool)  # it destroyed its world group with no exception in flight
    transport_failed = column(bool)  # creating a group, or gloo's transport, raised an error
    progress = column(np.int64, -1)
    quiet_s = column(np.float64)  # how long it had made no progress, as of `received_at`
    is_quiet = column(bool)  # it has a standstill, so its pending operations and the next three columns are known
    running = column(np.int32)  # how many pending operations have started and may block it
    unstarted = column(bool)
    failing = column(bool)
    unconfirmed = column(bool)  # it may still be in its latest operation, whose end could not be seen
    joining = column(bool)
    calling = column(bool)
    incomplete = column(bool)  # it has communicators that the analyzer does not see
    bypasses = column(bool)  # its GPU may wait for other ranks in kernels that are not NCCL's
    connects_unseen = column(bool)  # nothing shows when it waits inside NCCL for a peer to connect
    timed_out = column(bool)  # PyTorch's watchdog has given up on one of its operations
    overflowed = column(bool)  # some of its communicators or peers were dropped, to stay within limits
    operations = column(np.int64)
    joins = column(np.int64)
    steps = column(np.int64)
    stepped_at = column(np.float64, -math.inf)
    answers_requests = column(bool)  # its agent answers requests
    own_agent = column(bool)  # its agent is part of the job, and may be paused with it
    resumed_at = column(np.float64, -math.inf)  # when it was last reported to resume after a pause
    pinned_cores = column(np.int64)  # how many cores it may run on; 0 for all
    pace_reader = column(np.int64)
    # The range of ring records that the latest agent has read, with the count lost in it; then the count lost in all.
    reading = column(np.int64, shape=(3,))
    dropped_records = column(np.int64)
    member = column(np.int32, -1, (NUMBERS_INDEXED,))

    def __init__(self) -> None:
        super().__init__()
        self.views: list[Rank] = []
        self.pauses = Series(_PAUSES_KEPT, len(Pause._fields), Pause._make)
        self.usage = Series(MAX_READINGS, len(Usage._fields), Usage._make)
        self.paces = Series(MAX_READINGS, len(Pace._fields), Pace._make)
        self.tokens = Series(MAX_READINGS, len(Tokens._fields), Tokens._make)
        self.declared: dict[tables.Table, _Latest] = {}

    def add(self, number: int, host: str | None = None, pid: int | None = None, gpu: Gpu | None = None) -> Rank:
        for series in (self.pauses, self.usage, self.tokens, self.paces):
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
        return np.asarray((self.dead & self.transport_failed) | (self.is_quiet & self.failing) | self.timed_out)

    def silent(self, now: float) -> Column:
        """Return a mask of the ranks that are not known to be dead, but that no agent has reported recently."""
        return np.asarray(~self.dead & ((self.liveness == _WITHDRAWN) | (now - self.received_at > STALE_AFTER_S)))


# numpy is slow to compare with an enum's member.
_STOPPED, _DEAD, _WITHDRAWN = int(Liveness.STOPPED), int(Liveness.DEAD), int(Liveness.WITHDRAWN)


class Rank:
    __slots__ = (
        *("table", "row", "number", "host", "pid", "gpu", "born_at", "ending", "exception", "signal", "exit_code"),
        *("tenant", "host_root", "joining_with", "readings", "examination", "survey", "hardware", "members", "flows"),
        *("has_number", "losses", "pending_rows", "active_rows", "call_rows"),
    )
    received_at = Cell[float]()
    liveness = Cell(Liveness)
    liveness_at = Cell[float]()
    finished = Cell[bool]()
    transport_failed = Cell[bool]()
    progress = Cell[int]()
    quiet_s = Cell[float]()
    is_quiet = Cell[bool]()
    unstarted = Cell[bool]()
    unconfirmed = Cell[bool]()
    joining = Cell[bool]()
    calling = Cell[bool]()
    incomplete = Cell[bool]()
    bypasses = Cell[bool]()
    connects_unseen = Cell[bool]()
    operations = Cell[int]()
    joins = Cell[int]()
    steps = Cell[int]()
    stepped_at = Cell[float]()
    answers_requests = Cell[bool]()
    pinned_cores = Cell[int]()
    pace_reader = Cell[int]()
    dropped_records = Cell[int]()

    def __init__(self, table: Ranks, row: int, number: int, host: str | None, pid: int | None, gpu: Gpu | None) -> None:
        self.table, self.row, self.number, self.host, self.pid, self.gpu = table, row, number, host, pid, gpu
        self.has_number = True  # False if the evidence does not say which rank this is; `number` is then only a key
        self.born_at = 0.0
        self.tenant, self.host_root = "", False  # the process's owner, if its agent knows
        self.ending, self.exception = Ending.ABRUPT, ""
        self.signal = 0  # the signal that killed it, if known
        self.exit_code: int | None = None
        self.losses: Losses | None = None
        self.joining_with: tuple[range, ...] = ()  # the members of the group that it is creating or first using
        # The ranges that other agents have read of its ring: first record -> (end, records lost).
        self.readings: dict[int, tuple[int, int]] = {}
        self.examination: Examination | None = None  # this and `survey` are dropped when it makes progress
        self.survey: Survey | None = None
        self.hardware: Hardware | None = None
        self.members: dict[int, Member] = {}
        self.flows: dict[Ends | Neighbour, Flow] = {}
        # Packed rows: its pending operations; the started or failed ones that may block it; and its last calls.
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
        failing = self.is_quiet and self.table.failing.item(self.row)
        return bool((self.dead and self.transport_failed) or failing or self.table.timed_out.item(self.row))

    @property
    def has_closed_all(self) -> bool:
        return all(member.closed for member in self.members.values())

    @property
    def running(self) -> list[Operation]:
        """The rank's started operations, except those that it has not waited for yet, and background threads'."""
        rows = np.frombuffer(self.active_rows if self.is_quiet else b"", PENDING)
        members = map(self.members.get, rows["communicator"].tolist())
        pairs = zip(operations(rows), members, strict=True)
        return [operation for operation, member in pairs if operation.started and not (member and member.background)]

    @property
    def has_background_kernel(self) -> bool:
        """Whether a background thread's operation is on the rank's GPU, which it keeps busy."""
        return any(member.background and member.on_device and member.pending for member in self.members.values())

    def latest(self, declared: tables.Table) -> dict[str, float] | None:
        """Return the rank's latest values in a declared table by column, with `received_at`; or None if it has none."""
        latest = self.table.declared.get(declared)
        if latest is None or self.row >= len(latest) or latest.received_at[self.row] == -math.inf:
            return None
        values = dict(zip(declared.columns, latest.values.item(self.row), strict=False))
        return values | {"received_at": latest.received_at.item(self.row)}

    def silent(self, now: float) -> bool:
        liveness = self.table.liveness.item(self.row)
        return bool(liveness != _DEAD and (liveness == _WITHDRAWN or now - self.received_at > STALE_AFTER_S))


class Communicators(Table):
    """The table of a job's communicators. A row with no members is free for another communicator of that size."""

    first = column(np.int64)  # its first row in the table of members
    size = column(np.int64)
    present = column(np.int64)  # how many members have been reported
    gpu_clock = column(bool)
    conditions_seen = column(np.uint8)  # the flags that any member has had
    compared = column(np.int64)  # the last call whose hash all members have reported
    contested = column(np.int64)  # the last call that two members may have made differently
    rooted = column(np.int64)  # the last call that is known to have had a root
    diverged = column(bool)
    # For a communicator that the hook tracks: the fewest calls of any quiet member, and since when another member has
    # made more.
    led_from = column(np.int64)
    led_since = column(np.float64, math.inf)
    sampled = column(np.int64)  # the last operation whose timing all members have reported
    accounted = column(np.int64)  # the last operation that all members have sampled for the time accounts
    history = column(np.int32, -1)  # its row in the cohort of its size

    def __init__(self) -> None:
        super().__init__()
        self.views: list[Communicator] = []
        self.cohorts: dict[int, Cohort] = {}

    def at(self, rows: Column) -> list[Communicator]:
        return picked(self.views, rows)

    def over(self, function: np.ufunc, by_member: Column) -> Column:
        """Reduce a column of members to one value for each communicator, with a ufunc such as np.minimum."""
        return np.asarray(function.reduceat(by_member, self.first))


class Communicator:
    __slots__ = ("divergences", "gpu_clock", "id", "members", "name", "row", "size", "table")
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
        # An old finding may name a communicator that has ended, and whose row another one now uses.
        return History(self.table.cohorts[self.size], row) if row >= 0 and self.members else NO_HISTORY


class Member:
    """One rank's membership in one communicator."""

    __slots__ = ("communicator", "local_rank", "number", "past", "rank", "row", "table")
    condition = Cell(Condition)
    calls = Cell[int]()
    settled_call = Cell[int]()
    submitted = Cell[int]()
    started = Cell[int]()
    completed = Cell[int]()
    unseen = Cell[int]()
    answered_call = Cell[int]()
    unseen_at = Cell[float]()
    exchanged_at = Cell[float]()

    def __init__(
        self, table: Members, row: int, rank: Rank, communicator: Communicator, local_rank: int, number: int
    ) -> None:
        self.table, self.row, self.rank, self.communicator = table, row, rank, communicator
        self.local_rank, self.number = local_rank, number
        self.past: Past | None = None  # its earlier calls, if a rule has asked for them

    @property
    def closed(self) -> bool:
        return Condition.CLOSED in self.condition

    @property
    def background(self) -> bool:
        return Condition.BACKGROUND in self.condition

    @property
    def followed(self) -> bool:
        return Condition.FOLLOWED in self.condition

    @property
    def on_device(self) -> bool:
        """Whether the member's operations run on the rank's GPU, even if they are not timed there."""
        return self.communicator.gpu_clock or Condition.CALLS_ONLY in self.condition

    @property
    def pending(self) -> list[Operation]:
        """The member's unfinished operations. The list is empty unless the rank is quiet."""
        if not (self.rank.is_quiet and self.table.has_pending.item(self.row)):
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


_UNHEARD = Ranks().add(0).table
_UNHEARD.received_at[0] = -math.inf


def unheard(number: int) -> Rank:
    """Return a placeholder for a rank that was never reported. All placeholders share one row: do not write to it."""
    return Rank(_UNHEARD, 0, number, None, None, None)
