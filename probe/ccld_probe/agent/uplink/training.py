"""The tables that say how ranks train: their slips, and the tokens dispatched to them. Both come from ring headers."""

from collections.abc import Mapping

from ccld_proto import tables

from ..ranks.rank import Rank
from ..ring import layout
from ..ring.layout import Rows


def training_tables(ranks: Mapping[int, Rank]) -> dict[tables.Table, Rows]:
    """Return the tables that some rank has a row of. `ranks` is keyed by the index in the batch."""
    slips = {index: row for index, rank in ranks.items() if (row := layout.valid_slips(rank.header))}
    tokens = {
        index: (int(rank.header["dispatches"]), int(rank.header["tokens"]))
        for index, rank in ranks.items()
        if rank.header["dispatches"]
    }
    return {table: table.rows(rows) for table, rows in ((tables.SLIPS, slips), (tables.TOKENS, tokens)) if rows}
