"""Conversion between the rows of a table and protobuf messages whose fields have the same names as the columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .tables import Rows


def messages(message_type: Any, rows: Rows) -> list[Any]:
    """Return one message for each row. Columns that the message type lacks are left out."""
    names = [name for name in rows.dtype.names or () if name in message_type.DESCRIPTOR.fields_by_name]
    columns = [(rows[name] != 0 if name == "started" else rows[name]).tolist() for name in names]
    return [message_type(**dict(zip(names, values, strict=True))) for values in zip(*columns, strict=True)]


def from_messages(layout: np.dtype[Any], found: Sequence[Any]) -> Rows:
    """Return one row for each message. Columns that the messages lack are zero, and large values wrap around."""
    rows = np.zeros(len(found), layout)
    for name in set(layout.names or ()).intersection(found[0].DESCRIPTOR.fields_by_name) if found else ():
        widest = np.int64 if layout[name].kind == "i" else np.uint64
        rows[name] = np.array([getattr(message, name) for message in found], widest)
    return rows
