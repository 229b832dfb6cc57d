"""Remembers which rows of a table a stream has sent, so that only changed rows are sent again."""

from typing import Any

import numpy as np

from ..ring import layout
from ..ring.layout import Rows


class SentRows:
    """The sent rows of one table. Rows are compared as byte strings, which is much faster than field by field."""

    def __init__(self, dtype: np.dtype[Any], *keys: str, compared_bytes: int = 0) -> None:
        """Identify a row by `rank` and the `keys`. With `compared_bytes`, compare only that many leading bytes."""
        self._dtype, self._keys = dtype, ("rank", *keys)
        self._whole = np.dtype(f"S{dtype.itemsize}")
        self._compared = np.dtype(f"S{compared_bytes}") if compared_bytes else None
        self._given: Rows = np.empty(0, dtype)
        self._shape: list[bytes] = []
        self._sent: Rows = np.empty(0, self._whole)  # in the order of `_given`; zeros for an unsent row

    def changed(self, rows: Rows, held_back: Rows | None = None, *, send_new: bool = False) -> Rows:
        """Return the rows that have changed, and count them as sent.

        Rows in the mask `held_back` are kept for later. With `send_new`, a row that was never sent is not held back.
        """
        data, shape = rows.tobytes(), [rows[key].tobytes() for key in self._keys]
        now, before = np.frombuffer(data, self._whole), self._sent if shape == self._shape else self._lined_up(rows)
        self._given, self._shape, self._sent = np.frombuffer(data, self._dtype), shape, now
        changed = (
            before != now if self._compared is None else before.astype(self._compared) != now.astype(self._compared)
        )
        if held_back is not None:
            held_back = held_back & (before != b"") if send_new else held_back
            changed &= ~held_back
            self._sent = np.where(held_back, before, now)
        return self._given.compress(changed)

    def renumber(self, places: Rows) -> None:
        """Follow a change in the order of ranks. `places` has each rank's new index, or -1 if the rank is gone."""
        kept = places[self._given["rank"]] >= 0
        self._given, sent = self._given.compress(kept), self._sent.compress(kept).view(self._dtype)
        sent["rank"] = self._given["rank"] = places[self._given["rank"]]
        self._sent, self._shape = sent.view(self._whole), []

    def _lined_up(self, rows: Rows) -> Rows:
        """Return what was last sent for each of these rows, or zeros."""
        if not len(self._given):
            return np.zeros(len(rows), self._whole)
        places = {key: place for place, key in enumerate(layout.tuples(self._given, *self._keys))}
        padded = np.concatenate([self._sent, np.zeros(1, self._whole)])
        return np.asarray(padded.take([places.get(key, -1) for key in layout.tuples(rows, *self._keys)]))
