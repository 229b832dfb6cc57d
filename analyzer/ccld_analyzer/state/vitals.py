"""Each rank's running totals over the last minute or two: its steps, its lost CPU time, and its network flows."""

from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from .columns import Cell, Column, Table, column
from .series import Readings, Series

MAX_READINGS = 64
MAX_FLOWS, MAX_FLOW_READINGS = 64, 32  # of a rank, and of a flow
_FLOW_KEPT_S = 600.0
# An agent reports early when something changes. Readings closer together than this would only push out older ones.
MIN_GAP_S = 0.5
# A flow's best rate must last this long, and carry enough bytes that latency does not matter.
_KEPT_UP_S, _KEPT_UP_BYTES = 3.0, 1 << 20


class Usage(NamedTuple):
    at: float
    collection_s: float
    run_queue_s: float  # ready to run with no core free; 0 where unknown


class Tokens(NamedTuple):
    """A rank's running totals of uneven all-to-alls, and of the tokens that they dispatched to it."""

    at: float
    dispatches: float
    tokens: float


class Pace(NamedTuple):
    """A rank's running totals over whole optimizer steps."""

    at: float
    steps: int
    clock_s: float
    idle_s: float
    longest_operation_s: float  # this and the next are summed over the steps
    longest_gap_s: float
    operations: int
    overlapping: int  # operations that the rank may have computed beside


class Sent(NamedTuple):
    at: float
    clock_s: float
    bytes: int
    busy_s: float  # with data in flight
    held_s: float  # the part of `busy_s` in which the receiver's window was full


class Ends(NamedTuple):
    """The two ends of a TCP connection."""

    address: str
    port: int
    peer_address: str
    peer_port: int


class Neighbour(NamedTuple):
    """The receiver of NCCL's network sends."""

    communicator: int  # the sender's own number for the communicator
    peer: int  # a local rank


_Reading = TypeVar("_Reading", "Tokens", Usage, Pace, Sent)


class _Sender(Protocol):
    """The parts of a rank that the table of flows uses."""

    row: int
    flows: "dict[Ends | Neighbour, Flow]"


class Flows(Table):
    """The table of flows. A flow is what one rank sends on one TCP connection, or to one NCCL peer."""

    rank = column(np.int32, -1)  # the sender's row; -1 if this row is free
    member = column(np.int32, -1)  # for NCCL: the sender's row among the members, and the other end's local rank
    peer = column(np.int32)
    address = column(np.int64)  # for TCP: a hash of the sender's address, and the row of the reverse flow
    _opposite = column(np.int32, -1)
    best_rate = column(np.float64)  # the best sustained rate, in bytes a second

    def __init__(self) -> None:
        super().__init__()
        self.readings = Series(MAX_FLOW_READINGS, len(Sent._fields), Sent._make)
        self._keys = self._rows = np.empty(0, np.int64)
        self.views: list[Flow] = []
        self._free: list[int] = []
        self._connections: dict[Ends, int] = {}

    def reserve(self, count: int) -> None:
        """Make room for `count` more flows."""
        if (more := count - len(self._free)) > 0:
            self.readings.extend(more)
            rows = range(self.extend(more), len(self))
            self.views += (Flow(self, row) for row in rows)
            self._free += reversed(rows)

    def open(self, rank: _Sender, way: Ends | Neighbour, now: float, member: int = -1) -> "Flow":
        """Open a flow, evicting old ones if needed. For NCCL, give the sender's `member` row, and then call `index`."""
        # NCCL's flows close with their communicators. Nothing reports a closed TCP connection, so those expire.
        if isinstance(way, Ends) or len(rank.flows) >= MAX_FLOWS:
            ages = {old: now - flow.readings[-1].at if flow.readings else 0 for old, flow in rank.flows.items()}
            self.close(rank, [old for old, age_s in ages.items() if age_s >= _FLOW_KEPT_S])
            if len(rank.flows) >= MAX_FLOWS:
                self.close(rank, [max(rank.flows, key=ages.__getitem__)])
        self.reserve(1)
        flow = rank.flows[way] = self.views[self._free.pop()]
        self.readings.count[flow.row] = 0
        self.rank[flow.row], flow.way, flow.interface = rank.row, way, ""
        if isinstance(way, Neighbour):
            self.member[flow.row], self.peer[flow.row] = member, way.peer
        else:
            self._connections[way], self.address[flow.row] = flow.row, hash(way.address)
            if (opposite := self._connections.get(Ends(*way[2:], *way[:2]))) is not None:
                self._opposite[flow.row], self._opposite[opposite] = opposite, flow.row
        return flow

    def close(self, rank: _Sender, ways: list[Ends | Neighbour]) -> None:
        for way in ways:
            row = rank.flows.pop(way).row
            if isinstance(way, Ends) and self._connections.get(way) == row:
                del self._connections[way]
            self.reset(row)
            self.readings.count[row] = 0
            self._free.append(row)

    def find(self, members: Column, peers: Column) -> Column:
        """Return the row of the NCCL flow from each member to each peer, or -1."""
        if not len(self._keys):
            return np.full(len(members), -1)
        rows = self._rows.take(self._keys.searchsorted(members << 32 | peers), mode="clip")
        return np.where((self.member[rows] == members) & (self.peer[rows] == peers), rows, -1)

    def opposites(self, rows: Column) -> Column:
        """Return the row of each TCP flow's reverse direction, or -1 if the other end is not a rank."""
        opposites = self._opposite[rows]
        return np.where(self._opposite[opposites] == rows, opposites, -1)

    def index(self) -> None:
        """Sort the NCCL flows' keys again, so that `find` sees the new flows."""
        keys = self.member.astype(np.int64) << 32 | self.peer
        self._rows = keys.argsort(kind="stable")
        self._keys = keys[self._rows]

    def read(self, rows: Column, readings: Column) -> None:
        """Add one reading of running totals to each of these flows, and update their best rates."""
        note(self.readings, rows, readings)
        sent = Sent(*growths(self.readings, rows, _KEPT_UP_S + 1).T)
        kept_up = (sent.clock_s >= _KEPT_UP_S) & (sent.bytes >= _KEPT_UP_BYTES) & (sent.busy_s > 0)
        rates = np.divide(sent.bytes, sent.busy_s, out=np.zeros(len(rows)), where=kept_up)
        self.best_rate[rows] = np.maximum(self.best_rate[rows], rates)


class Flow:
    __slots__ = ("interface", "row", "table", "way")
    member = Cell[int]()
    best_rate = Cell[float]()

    def __init__(self, table: Flows, row: int) -> None:
        self.table, self.row, self.interface = table, row, ""
        self.way: Ends | Neighbour

    @property
    def readings(self) -> Readings[Sent]:
        return self.table.readings.of(self.row)


def note(series: Series[_Reading], rows: Column, readings: Column) -> None:
    """Append running totals to a series. If a total has fallen, it was restarted, so its row is cleared first."""
    grown = readings - series.back(rows)
    if (fallen := grown < 0).any():
        series.count[rows[fallen.any(axis=1)]] = 0
    due = (grown[:, 0] >= MIN_GAP_S) | (series.count[rows] == 0)
    series.append(*((rows, readings) if due.all() else (rows[due], readings[due])))


def growths(series: Series[_Reading], rows: Column, span_s: float) -> Column:
    """Return how much each field grew over about the last `span_s` seconds of each row's readings."""
    return np.asarray(series.back(rows) - series.back(rows, np.maximum(series.within(rows, 0, span_s), 1)))
