"""Applies ranks' running totals: CPU use, step times and network flows.

For each reported row, `rows` or `members` has its index in the job's table, and `at` has when it was received.
"""

from collections.abc import Sequence

import numpy as np

from ccld_proto.tables import Rows
from ccld_proto.v1 import telemetry_pb2 as wire

from ..schema.text import plain
from ..state.columns import Column
from ..state.job import Job
from ..state.ranks import Rank, Ranks
from ..state.vitals import MAX_FLOWS, Ends, Neighbour, note


def apply_usage(ranks: Ranks, rows: Column, reported: Rows, at: Column) -> None:
    note(ranks.usage, rows, np.array([at, reported["collection_ns"] / 1e9, reported["run_queue_ns"] / 1e9]).T)
    ranks.pinned_cores[rows] = reported["pinned_cores"]


def apply_tokens(ranks: Ranks, rows: Column, reported: Rows, at: Column) -> None:
    note(ranks.tokens, rows, np.array([at, reported["dispatches"], reported["tokens"]]).T)


def apply_paces(ranks: Ranks, rows: Column, reported: Rows, at: Column) -> None:
    readers = reported["reader"].astype(np.int64)
    ranks.paces.count[rows[readers != ranks.pace_reader[rows]]] = 0
    ranks.pace_reader[rows] = readers
    seconds = (reported[name] / 1e9 for name in ("clock_ns", "idle_ns", "longest_operation_ns", "longest_gap_ns"))
    readings = np.array([at, reported["steps"], *seconds, reported["operations"], reported["overlapping"]]).T
    note(ranks.paces, rows, readings)


def apply_flows(job: Job, members: Column, reported: Rows, at: Column) -> None:
    """Apply the totals of NCCL's network sends."""
    table, peers = job.flow_table, reported["peer"].astype(np.int64)
    real = peers < job.communicator_table.size[job.member_table.communicator[members]]
    rows = table.find(members, peers)
    if len(new := np.flatnonzero(real & (rows < 0))):
        table.reserve(min(len(new), MAX_FLOWS * len(job.ranks) - len(table)))
        senders = job.rank_table.at(job.member_table.rank[members[new]])
        ways = map(Neighbour, reported["communicator"][new].tolist(), peers[new].tolist())
        for rank, way, now, member in zip(senders, ways, at[new].tolist(), members[new].tolist(), strict=True):
            if way not in rank.flows:
                table.open(rank, way, now, member)
        table.index()
        rows = table.find(members, peers)
    # NCCL's channels to one peer run in parallel, so divide their total time among them.
    busy_s = reported["busy_ns"] / 1e9 / np.maximum(reported["channels"], 1)
    readings = np.array([at, reported["clock_ns"] / 1e9, reported["bytes"], busy_s, reported["held_ns"] / 1e9]).T
    table.read(*((rows, readings) if rows.min() >= 0 else (rows[rows >= 0], readings[rows >= 0])))


def apply_connections(job: Job, rank: Rank, reported: Sequence[wire.Flow], now: float) -> None:
    """Apply the totals of one rank's TCP connections."""
    readings = {}
    for one in reported[:MAX_FLOWS]:
        way = Ends(plain(one.address), one.port, plain(one.peer_address), one.peer_port)
        flow = rank.flows.get(way) or job.flow_table.open(rank, way, now)
        flow.interface = plain(one.interface) or flow.interface
        readings[flow.row] = now, one.clock_ns / 1e9, one.bytes, one.busy_ns / 1e9, one.held_ns / 1e9
    if readings:
        job.flow_table.read(np.array(list(readings)), np.array(list(readings.values()), np.float64))
