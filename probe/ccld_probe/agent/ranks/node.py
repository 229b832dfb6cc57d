"""The encoder's input: the state of one host's ranks at one moment, from real rings or from the simulator."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ccld_proto.tables import PERIOD, PLAN, SAMPLE, TOTAL, Rows, Table
from ccld_proto.v1 import telemetry_pb2 as wire

# More peers than this in one communicator means an all-to-all, whose counts matter only once it stops.
MAX_PEERS_SENT_WHILE_ACTIVE = 8
# A standstill lists this many of each communicator's last calls, and as many around its settled call.
CALLS_SENT_PER_COMMUNICATOR = 16
# It also lists up to this many each of a rank's failed, running and unstarted operations.
PENDING_SENT = 128


class Loss(NamedTuple):
    """The death of a DataLoader's worker, and whether the OOM killer had just struck in the rank's cgroup."""

    worker_pid: int = 0  # 0 if no worker died
    worker_status: int = 0  # its exit status, or minus its signal
    oom_kill: bool = False


@dataclass(frozen=True, eq=False)
class Details:
    """The facts about a rank that seldom change. The encoder looks for changes only when given a new object."""

    identity: wire.Identity  # with `pid` and `gpu`, but no `age_ns`
    opened_ns: int  # when its ring was made, by the clock of Node.now_ns
    memberships: Sequence[wire.Membership]  # all of them
    exception: str = ""
    joining_with: Sequence[wire.RankRange] = ()
    losses: Loss | None = None


class Standstill(NamedTuple):
    """The unfinished operations and last calls of ranks that have gone quiet or died."""

    pending: Rows  # OPERATION
    calls: Rows  # OPERATION; those of one communicator together, oldest first
    unconfirmed: Collection[int] = ()  # indices of the ranks whose last operation may or may not have finished


@dataclass(slots=True)
class Node:
    """One host's ranks at one moment, as tables in the protocol's layouts with zeros in the spare columns.

    A row's `rank` is an index into `ranks`, and rows are sorted by it. The encoder neither changes nor keeps a table,
    so tables may be slices of larger ones and may be reused. Encoding is fastest if rows keep their order.

    A rank that leaves `ranks` is withdrawn. A rank whose death has been sent needs no rows in the other tables.
    """

    now_ns: int
    # The whole current state. The encoder sends only what has changed since its last batch.
    ranks: Rows  # RANK, oldest first, each process once. Every quiet or dead rank has the STANDSTILL flag.
    details: Sequence[Details]  # one for each of `ranks`
    positions: Rows  # POSITION, one for each membership
    peers: Rows  # PEER
    paces: Rows  # PACE, one for each rank that has a whole step
    # Since the previous Node, and sent as they are. `sampling.strides` says which timings and marks there should be.
    timings: Rows  # TIMING
    marks: Rows  # MARK
    flows: Rows  # FLOW
    # Called at most once, and only if ranks have gone quiet or died since their last standstill. It gets their indices
    # in `ranks`, and the rows of `positions` whose calls are needed.
    standstill: Callable[[Sequence[int], Rows], Standstill]
    # By index in `ranks`. Each reading is a new object, which is how the encoder knows whether it has sent it.
    tcp_flows: Mapping[int, Sequence[wire.Flow]] = field(default_factory=dict)
    # Part of the whole state: each rank's latest, oldest first.
    plans: Rows = field(default_factory=lambda: np.empty(0, PLAN))
    # Since the previous Node: at most one period of each rank, with its totals and samples.
    periods: Rows = field(default_factory=lambda: np.empty(0, PERIOD))
    totals: Rows = field(default_factory=lambda: np.empty(0, TOTAL))
    samples: Rows = field(default_factory=lambda: np.empty(0, SAMPLE))
    # The latest rows of each declared table, which are sent with every report.
    readings: Mapping[Table, Rows] = field(default_factory=dict)
    # By index in `ranks`, where it differs from `progress`: a count that background threads raise too. A quiet rank's
    # standstill is sent again when it changes.
    activity: Mapping[int, int] = field(default_factory=dict)
