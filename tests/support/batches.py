"""Builds batches by hand, in the tables that agents send, and reads their rows."""

from collections import defaultdict

import numpy as np

from ccld_analyzer.ingest.inbox import Inbox
from ccld_proto import tables
from ccld_proto.codes import ALL_REDUCE
from ccld_proto.v1 import telemetry_pb2 as wire

# An agent states these both in a rank's row and in its RankUpdate.
_IN_BOTH = ("process", "liveness", "liveness_ns", "progress")


class BatchBuilder:
    """Collects one batch, rank by rank. Each rank gets a RankUpdate, as in the first batch of a stream."""

    def __init__(self, host=""):
        self._batch, self._rows = wire.Batch(host=host), defaultdict(list)

    def add_rank(self, **fields):
        """Add a rank, and return its RankUpdate. A field is a column of RANK or a field of RankUpdate."""
        self._rows["ranks"].append({name: fields[name] for name in fields.keys() & tables.RANK.names})
        return self._batch.ranks.add(**_update_fields(fields))

    def add_row(self, name, **columns):
        """Add a row of the latest rank to a table."""
        self._rows[name].append(columns | {"rank": len(self._batch.ranks) - 1})

    def add_position(self, completed, *, blocked):
        """Give the latest rank so many completed all-reduces in communicator 1, and one more begun if `blocked`."""
        begun = dict.fromkeys(("calls", "submitted", "started"), completed + blocked)
        self.add_row("positions", communicator=1, settled_call=completed, completed=completed, timed=completed, **begun)
        if blocked:
            call = completed + 1
            self.add_row("pending", communicator=1, function=ALL_REDUCE, peer=-1, call=call, sequence=call, started=1)

    def build(self):
        self._batch.tables.SetInParent()
        for name, added in self._rows.items():
            setattr(self._batch.tables, name, table(tables.LAYOUTS[name], added).tobytes())
        return self._batch


def apply_batch(attempts, batch, now):
    """Apply one batch to the state of its jobs at once."""
    inbox = Inbox(attempts)
    inbox.take(batch, now)
    inbox.settle(now)


def table(layout, columns_by_row):
    """Return a table with one row for each dict of columns. A column that is not given is zero."""
    made = np.zeros(len(columns_by_row), layout)
    for name in {name for row in columns_by_row for name in row}:
        made[name] = np.array([row.get(name, 0) for row in columns_by_row], layout[name])
    return made


def rows(batch, name):
    return np.frombuffer(getattr(batch.tables, name), tables.LAYOUTS[name])


def change_rank(batch, index, **fields):
    """Set columns of one rank's row, and fields of its RankUpdate, in a batch that BatchBuilder made."""
    ranks = rows(batch, "ranks").copy()
    for name in fields.keys() & tables.RANK.names:
        ranks[name][index] = fields[name]
    batch.tables.ranks = ranks.tobytes()
    for name, value in _update_fields(fields).items():
        setattr(batch.ranks[index], name, value)


def _update_fields(fields):
    return {name: value for name, value in fields.items() if name in _IN_BOTH or name not in tables.RANK.names}
