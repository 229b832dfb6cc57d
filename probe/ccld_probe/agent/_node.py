"""What the encoder is given: a node's ranks at one moment, from real rings or from a simulation."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ccld_proto.tables import PERIOD, PLAN, SAMPLE, TOTAL, Rows
from ccld_proto.v1 import telemetry_pb2 as wire

# More peers than this in one communicator is an all-to-all, whose counts are of use only once it has stopped.
PEERS_SENT_ON_THE_MOVE = 8
# A standstill has so many of a communicator's last calls, and as many around its settled call.
CALLS_SENT_PER_COMMUNICATOR = 16
# And so many of a rank's failed operations, of its running ones, and of those not started.
PENDING_SENT = 128


@dataclass(frozen=True, eq=False)
class Details:
    """What seldom changes of a rank. Give the same object until something does: only a new one is looked into."""

    identity: wire.Identity  # with `pid` and `gpu`, but no `age_ns`
    opened_ns: int  # when its ring was made, by the clock of Node.now_ns
    memberships: Sequence[wire.Membership]  # all of them
    exception: str = ""
    joining_with: Sequence[wire.RankRange] = ()


class Standstill(NamedTuple):
    pending: Rows  # OPERATION
    calls: Rows  # OPERATION; those of one communicator together, oldest first
    unconfirmed: Collection[int] = ()  # places of ranks


@dataclass(slots=True)
class Node:
    """Tables have the layouts of ccld_proto.tables, with zeros in the spare columns.

    A row's `rank` is a place in `ranks`, and rows are in order of it. The encoder changes no table and keeps none, so
    they may be slices of larger ones, and be written over afterwards. It is quickest while each table of the whole
    state keeps its rows in the same order.

    A rank that is no longer in `ranks` is withdrawn. One that is in Encoder.buried needs no rows in the other tables.
    """

    now_ns: int
    # The whole present state, of which the encoder sends what a stream has not been told.
    ranks: Rows  # RANK, oldest first, each process once. STANDSTILL flags every rank that is at rest or dead.
    details: Sequence[Details]  # one for each of `ranks`
    positions: Rows  # POSITION, one for each membership
    peers: Rows  # PEER
    paces: Rows  # PACE, one for each rank that has a whole step
    # Since the previous Node, and sent as they are. `_sampling.strides` says which timings and marks there should be.
    timings: Rows  # TIMING
    marks: Rows  # MARK
    flows: Rows  # FLOW
    # Called at most once, and only if some ranks have come to rest or died since their last standstill. It gets their
    # places in `ranks`, and those rows of `positions` whose calls are wanted.
    standstill: Callable[[Sequence[int], Rows], Standstill]
    # By place in `ranks`. Each reading is a new object, by which a stream knows whether it has sent it.
    tcp_flows: Mapping[int, Sequence[wire.Flow]] = field(default_factory=dict)
    # Part of the whole state: each rank's latest, oldest first.
    plans: Rows = field(default_factory=lambda: np.empty(0, PLAN))
    # Since the previous Node: at most one period of each rank, with its totals and samples.
    periods: Rows = field(default_factory=lambda: np.empty(0, PERIOD))
    totals: Rows = field(default_factory=lambda: np.empty(0, TOTAL))
    samples: Rows = field(default_factory=lambda: np.empty(0, SAMPLE))
