"""Turns what an agent says in messages, as the first release's agents say everything, into tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ccld_proto import tables as layout
from ccld_proto.tables import Rows
from ccld_proto.v1 import telemetry_pb2 as wire

from .limits import BadBatch

# The first release's agents may leave these empty.
_OPTIONAL = ("function", "size", "duration_ns")


def pack(batch: wire.Batch) -> dict[str, bytes]:
    """By the field of Tables."""
    updates = list(enumerate(batch.ranks))
    stills = [(rank, update.standstill) for rank, update in updates if update.HasField("standstill")]
    tables = {
        "ranks": np.array([_rank(update) for update in batch.ranks], layout.RANK),
        "positions": _columns(batch.positions, layout.POSITION, len(updates)),
        "timings": _columns(batch.timings, layout.TIMING, len(updates)),
        "marks": _columns(batch.marks, layout.MARK, len(updates)),
        "paces": rows(layout.PACE, ((rank, [one.pace]) for rank, one in updates if one.HasField("pace"))),
        "peers": rows(layout.PEER, ((rank, one.peers) for rank, one in updates)),
        "flows": rows(layout.FLOW, ((rank, [f for f in one.flows if not f.address]) for rank, one in updates)),
        "pending": rows(layout.OPERATION, ((rank, still.pending) for rank, still in stills)),
        "calls": rows(layout.OPERATION, ((rank, still.calls) for rank, still in stills)),
    }
    return {name: tables[name].tobytes() if name in tables else b"" for name in layout.LAYOUTS}


def rows(kind: np.dtype[Any], by_rank: Iterable[tuple[int, Sequence[Any]]]) -> Rows:
    """From messages whose fields are named like the columns."""
    told = [(rank, message) for rank, messages in by_rank for message in messages]
    table = np.zeros(len(told), kind)
    if told:
        table["rank"] = [rank for rank, _ in told]
        for name in set(kind.names or ()).intersection(told[0][1].DESCRIPTOR.fields_by_name):
            _fill(table, name, [getattr(message, name) for _, message in told])
    return table


def _columns(told: Any, kind: np.dtype[Any], ranks: int) -> Rows:
    columns = {name: getattr(told, name) for name in told.DESCRIPTOR.fields_by_name}
    columns = {name: values for name, values in columns.items() if values or name not in _OPTIONAL}
    if len(set(map(len, columns.values()))) > 1 or max(told.rank[:], default=-1) >= ranks:
        raise BadBatch(f"the columns of {told.DESCRIPTOR.name} do not line up")
    table = np.zeros(len(told.rank), kind)
    for name, values in columns.items() if len(table) else ():
        _fill(table, name, values[:])
    return table


def _fill(table: Rows, name: str, values: list[int]) -> None:
    table[name] = np.array(values, np.int64 if table.dtype[name].kind == "i" else np.uint64)


def _rank(update: wire.RankUpdate) -> tuple[int, ...]:
    if update.withdrawn:
        return (0,) * len(layout.RANK.names or ())
    flags = (
        layout.JOINING * update.joining
        | layout.CALLING * update.calling
        | layout.INCOMPLETE * update.incomplete
        | layout.FINISHED * update.finished
        | layout.LET_DOWN * update.let_down
        | layout.STANDSTILL * update.HasField("standstill")
        | layout.UNCONFIRMED * update.standstill.unconfirmed
        | layout.HAS_EXIT_CODE * update.HasField("exit_code")
        | layout.HAS_RUN_QUEUE * update.HasField("run_queue_ns")
    )
    return (
        *(update.process, update.progress, update.quiet_ns, update.liveness_ns, update.operations, update.steps),
        *(update.joins, update.collections, update.collection_ns, update.run_queue_ns),
        *(update.reading.first, update.reading.end, update.reading.dropped, update.pinned_cores, update.exit_code),
        *(flags, update.signal % 2**16, update.liveness % 2**8, update.ending % 2**8),
    )
