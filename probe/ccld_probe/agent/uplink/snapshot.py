"""Builds the encoder's input, a Node, from the ranks of real rings."""

import functools
import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ccld_proto import tables
from ccld_proto.v1 import telemetry_pb2 as wire

from ..ranks.node import Node, Standstill
from ..ranks.periods import Period
from ..ranks.rank import Rank
from ..ring import layout
from ..ring.layout import Rows
from .training import training_tables

_ENDINGS = frozenset(wire.Ending.values())
ReadingsByPid = Mapping[tables.Table, Mapping[int, Sequence[float]]]


def snapshot(
    found: Sequence[Rank], gpus: Mapping[int, wire.Gpu], readings: ReadingsByPid, reported_dead: Collection[int]
) -> Node:
    """Return the ranks' state as a Node. Clear their timings, marks, flows and periods, which are sent only once."""
    # If a ring has been copied, prefer the one whose writer is alive.
    present = {rank.process: rank for rank in sorted(found, key=lambda rank: not rank.dead) if rank.identity}
    ranks = sorted(present.values(), key=lambda rank: int(rank.header["opened_ns"]))
    live = {index: rank for index, rank in enumerate(ranks) if rank.process not in reported_dead}
    paces = (rank.pace.totals | {"rank": index} for index, rank in live.items() if rank.pace.totals["steps"])
    node = Node(
        now_ns=time.clock_gettime_ns(time.CLOCK_BOOTTIME),
        ranks=np.array([_row(rank) for rank in ranks], tables.RANK),
        details=[rank.details(gpus.get(rank.pid)) for rank in ranks],
        positions=_table(tables.POSITION, {index: rank.communicators for index, rank in live.items()}, "number"),
        peers=_table(tables.PEER, {index: rank.peers for index, rank in live.items()}),
        paces=np.array([tuple(pace.values()) for pace in paces], tables.PACE),
        timings=_table(tables.TIMING, {index: rank.timings for index, rank in live.items()}),
        marks=_table(tables.MARK, {index: rank.marks for index, rank in live.items()}),
        flows=_table(tables.FLOW, {index: rank.link_flows for index, rank in live.items()}),
        standstill=functools.partial(_standstill, ranks),
        activity={index: rank.activity for index, rank in live.items() if rank.activity != rank.progress},
        tcp_flows={index: rank.tcp_flows for index, rank in live.items() if rank.tcp_flows},
        plans=_table(tables.PLAN, {index: rank.plans.rows for index, rank in live.items()}),
        periods=_table(tables.PERIOD, {index: rank.periods.latest.row for index, rank in live.items()}),
        totals=_table(tables.TOTAL, {index: rank.periods.latest.totals for index, rank in live.items()}),
        samples=_table(tables.SAMPLE, {index: rank.periods.latest.samples for index, rank in live.items()}),
        readings={
            table: table.rows(
                {index: values[rank.pid] for index, rank in live.items() if not rank.dead and rank.pid in values}
            )
            for table, values in readings.items()
        }
        | training_tables(live),
    )
    for rank in live.values():
        rank.timings, rank.marks, rank.link_flows = rank.timings[:0], rank.marks[:0], rank.link_flows[:0]
        rank.periods.latest = Period()
    return node


def _row(rank: Rank) -> tuple[int, ...]:
    header, status = rank.header, rank.exit.status if rank.dead and rank.exit else None
    signal = os.WTERMSIG(status) if status is not None and os.WIFSIGNALED(status) else 0
    exit_code = None if status is None or signal else os.WEXITSTATUS(status)
    departure, ending = int(header["departure"]), int(header["ending"])
    flags = (
        tables.JOINING * bool(header["joining"])
        | tables.CALLING * bool(header["calling"])
        | tables.INCOMPLETE * bool(header["communicators_lost"])
        | tables.FINISHED * (departure == layout.DEPARTURE_ORDERLY)
        | tables.TRANSPORT_FAILED * (departure == layout.DEPARTURE_LET_DOWN)
        | tables.STANDSTILL * rank.is_quiet
        | tables.BYPASSES * bool(header["notes"] & layout.NOTE_BYPASS)
        | tables.TIMED_OUT * bool(header["notes"] & layout.NOTE_TIMED_OUT)
        | tables.CONNECTS_UNSEEN * bool(header["notes"] & layout.NOTE_CONNECTS_UNSEEN)
        | tables.OWN_AGENT * rank.own_agent
        | tables.RESUMED * rank.resumed
        | tables.HAS_EXIT_CODE * (exit_code is not None)
        | tables.HAS_RUN_QUEUE * (rank.run_queue_ns is not None)
    )
    return (
        rank.process,
        rank.progress,
        *(max(int((rank.read_at - since) * 1e9), 0) for since in (rank.moved_at, rank.liveness_at)),
        *(int(header[name]) for name in ("operations", "steps", "joins", "collections", "collection_ns")),
        rank.run_queue_ns or 0,
        rank.ring.first_record,
        rank.ring.next_record,
        rank.ring.dropped,
        rank.pinned_cores,
        exit_code or 0,
        flags,
        signal,
        rank.liveness,
        ending if ending in _ENDINGS else wire.ENDING_UNSPECIFIED,
    )


def _table(dtype: np.dtype[Any], by_index: Mapping[int, Rows], communicator: str = "communicator") -> Rows:
    """Concatenate the ranks' rows in the layout `dtype`, and set each row's `rank` to its rank's index."""
    if not any(map(len, by_index.values())):
        return np.empty(0, dtype)
    rows = layout.joined(*by_index.values())
    table = layout.converted(rows, dtype, communicator=communicator)
    table["rank"] = np.repeat(list(by_index), [len(part) for part in by_index.values()])
    return table


def _standstill(ranks: Sequence[Rank], indices: Sequence[int], moved: Rows) -> Standstill:
    calls: dict[int, list[tuple[int, int, int]]] = {}
    for index, number, made, settled in layout.tuples(moved, "rank", "communicator", "calls", "settled_call"):
        calls.setdefault(index, []).append((number, made, settled))
    return Standstill(
        pending=_table(tables.OPERATION, {index: ranks[index].pending_rows() for index in indices}),
        calls=_table(tables.OPERATION, {index: ranks[index].calls.latest(parts) for index, parts in calls.items()}),
        unconfirmed=[index for index in indices if ranks[index].unconfirmed()],
    )
