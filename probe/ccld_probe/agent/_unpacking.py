"""Tables as messages, for an analyzer that does not take tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ccld_proto import tables
from ccld_proto.tables import Rows
from ccld_proto.v1 import telemetry_pb2 as wire

_FLAGS = {
    "joining": tables.JOINING,
    "calling": tables.CALLING,
    "incomplete": tables.INCOMPLETE,
    "finished": tables.FINISHED,
    "let_down": tables.LET_DOWN,
}
_OPTIONAL = {"exit_code": tables.HAS_EXIT_CODE, "run_queue_ns": tables.HAS_RUN_QUEUE}
# By table: what a row becomes, and how that joins its rank's update.
_PARTS: dict[str, tuple[Any, Any]] = {
    "paces": (wire.Pace, lambda update: update.pace.CopyFrom),
    "peers": (wire.Peer, lambda update: update.peers.append),
    "flows": (wire.Flow, lambda update: update.flows.append),
    "pending": (wire.Operation, lambda update: update.standstill.pending.append),
    "calls": (wire.Operation, lambda update: update.standstill.calls.append),
}


def unpack(batch: wire.Batch) -> None:
    """In place. A rank with an `exception` or `joining_with` must be in `batch.ranks`, changed or not."""
    rows = {name: np.frombuffer(getattr(batch.tables, name), dtype) for name, dtype in tables.LAYOUTS.items()}
    batch.ClearField("tables")
    told = {update.process: update for update in batch.ranks}
    updates = [update for update in batch.ranks if update.withdrawn]
    first = len(updates)
    for update in _updates(rows["ranks"]):
        if update.process in told:
            update.MergeFrom(told[update.process])
        updates.append(update)
    for name, (kind, adder) in _PARTS.items():
        for rank, message in zip(rows[name]["rank"].tolist(), messages(kind, rows[name]), strict=True):
            adder(updates[first + rank])(message)
    batch.ClearField("ranks")
    batch.ranks.extend(updates)
    for name in ("positions", "timings", "marks"):
        columns, table = getattr(batch, name), rows[name]
        for column in columns.DESCRIPTOR.fields_by_name if len(table) else ():
            getattr(columns, column).extend((table[column] + first if column == "rank" else table[column]).tolist())


def messages(kind: Any, rows: Rows) -> list[Any]:
    """One for each row, with the columns that have a namesake in it."""
    names = [name for name in rows.dtype.names or () if name in kind.DESCRIPTOR.fields_by_name]
    columns = [(rows[name] != 0 if name == "started" else rows[name]).tolist() for name in names]
    return [kind(**dict(zip(names, values, strict=True))) for values in zip(*columns, strict=True)]


def _updates(ranks: Rows) -> Iterator[wire.RankUpdate]:
    parts = messages(wire.RankUpdate, ranks), messages(wire.Reading, ranks), ranks["flags"].tolist()
    for update, reading, flags in zip(*parts, strict=True):
        update.reading.CopyFrom(reading)
        for name, flag in _FLAGS.items():
            setattr(update, name, bool(flags & flag))
        for name, flag in _OPTIONAL.items():
            if not flags & flag:
                update.ClearField(name)
        if flags & tables.STANDSTILL:
            update.standstill.SetInParent()
            update.standstill.unconfirmed = bool(flags & tables.UNCONFIRMED)
        yield update
