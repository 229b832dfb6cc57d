"""The rows of one table as a stream was last told them."""

from typing import Any

import numpy as np

from .ring import layout
from .ring.layout import Rows


class Told:
    """Rows are compared and moved as strings of bytes, which takes a fraction of the time that their fields would."""

    def __init__(self, dtype: np.dtype[Any], *keys: str, compared_bytes: int = 0) -> None:
        """`rank` and the `keys` name a row. With `compared_bytes`, a change to the rest of a row is no news."""
        self._dtype, self._keys = dtype, ("rank", *keys)
        self._whole = np.dtype(f"S{dtype.itemsize}")
        self._compared = np.dtype(f"S{compared_bytes}") if compared_bytes else None
        self._given: Rows = np.empty(0, dtype)
        self._shape: list[bytes] = []
        self._told: Rows = np.empty(0, self._whole)  # in the order of `_given`; zeros for a row not yet told

    def news(self, rows: Rows, waiting: Rows | None = None, *, tell_new: bool = False) -> Rows:
        """Those that have changed, but for the mask `waiting`. With `tell_new`, a row's first telling does not wait."""
        data, shape = rows.tobytes(), [rows[key].tobytes() for key in self._keys]
        now, before = np.frombuffer(data, self._whole), self._told if shape == self._shape else self._lined_up(rows)
        self._given, self._shape, self._told = np.frombuffer(data, self._dtype), shape, now
        changed = (
            before != now if self._compared is None else before.astype(self._compared) != now.astype(self._compared)
        )
        if waiting is not None:
            waiting = waiting & (before != b"") if tell_new else waiting
            changed &= ~waiting
            self._told = np.where(waiting, before, now)
        return self._given.compress(changed)

    def renumber(self, places: Rows) -> None:
        """`places` has each rank's new place, or -1."""
        kept = places[self._given["rank"]] >= 0
        self._given, told = self._given.compress(kept), self._told.compress(kept).view(self._dtype)
        told["rank"] = self._given["rank"] = places[self._given["rank"]]
        self._told, self._shape = told.view(self._whole), []

    def _lined_up(self, rows: Rows) -> Rows:
        if not len(self._given):
            return np.zeros(len(rows), self._whole)
        places = {key: place for place, key in enumerate(layout.tuples(self._given, *self._keys))}
        padded = np.concatenate([self._told, np.zeros(1, self._whole)])
        return np.asarray(padded.take([places.get(key, -1) for key in layout.tuples(rows, *self._keys)]))
