"""Learns how long each kind of symmetric operation usually takes in each communicator."""

import numpy as np

from .columns import Column, Sorted, column, distinct, marked, run_starts
from .operations import function_code

# A kind's code has the function in its high bits, and the size, to a quarter of an octave, in its low bits.
_SIZE_BITS, _CODE_BITS = 8, 12
_MAX_KINDS = 256
# The usual time is the lowest median of any run of this many windows, so a slowdown never becomes usual.
_RUN = 7
# In a symmetric operation every member waits for all the others, so the last to arrive measures only the transfer.
_SYMMETRIC = marked(np.array([function_code(name) for name in ("all_reduce", "all_gather", "reduce_scatter")]), 16)


def size_of(kinds: Column) -> Column:
    return np.asarray(2 ** ((kinds & (1 << _SIZE_BITS) - 1) / 4))


class Kinds(Sorted):
    """The usual time of each kind. A key has the communicator's row in its cohort, then the kind's code."""

    usual_s = column(np.float64, np.inf)  # seconds for each byte
    _open = column(np.float64, shape=(2,))  # seconds and bytes in the open window
    _run = column(np.float64, shape=(_RUN,))
    _runs = column(np.int64)

    def places(self, rows: Column, functions: Column, sizes: Column) -> Column:
        """Return the index of each operation's kind, or -1 if it is not compared. Valid until the next call."""
        compared = _SYMMETRIC.take(functions, mode="clip") & (sizes > 0)
        if not compared.any():
            return np.full(len(rows), -1)
        octaves = np.rint(4 * np.log2(np.maximum(sizes, 1))).astype(np.int64)
        keys = np.where(compared, rows.astype(np.int64) << _CODE_BITS | functions << _SIZE_BITS | octaves, -1)
        places = self.find(keys)
        if len(new := keys[compared & (places < 0)]):
            new = distinct(new)
            firsts, ends = new >> _CODE_BITS << _CODE_BITS, (new >> _CODE_BITS) + 1 << _CODE_BITS
            earlier = self.key.searchsorted(ends) - self.key.searchsorted(firsts)
            earlier += np.arange(len(new)) - new.searchsorted(firsts)
            self.insert(new[earlier < _MAX_KINDS])
            places = self.find(keys)
        return places

    def add(self, places: Column, seconds_and_bytes: Column) -> None:
        if not (compared := places >= 0).any():
            return
        for field in range(2):
            self._open[:, field] += np.bincount(places[compared], seconds_and_bytes[compared, field], len(self))

    def close(self, rows: Column, length: int) -> tuple[Column, Column, Column]:
        """Close these rows' windows. Return each one's sampled time, usual time, and the kind that took longest."""
        owners = self.key >> _CODE_BITS
        places = np.flatnonzero(marked(rows, length)[owners] & (self._open[:, 1] > 0))
        owners, (seconds, sizes) = owners[places], self._open[places].T
        self._open[places] = 0
        self._run[places, self._runs[places] % _RUN] = seconds / sizes
        self._runs[places] += 1
        if len(full := places[self._runs[places] % _RUN == 0]):
            self.usual_s[full] = np.minimum(np.sort(self._run[full])[:, _RUN // 2], self.usual_s[full])
        usual_s = np.where(self._runs[places] >= _RUN, self.usual_s[places] * sizes, seconds)
        order = np.lexsort((-seconds, owners))
        longest, codes = order[run_starts(owners[order])], np.zeros(length)
        codes[owners[longest]] = self.key[places[longest]] & ((1 << _CODE_BITS) - 1)
        return np.bincount(owners, seconds, length)[rows], np.bincount(owners, usual_s, length)[rows], codes[rows]

    def discard(self, rows: Column) -> None:
        self._open[np.isin(self.key >> _CODE_BITS, rows)] = 0

    def forget(self, rows: Column) -> None:
        self.remove(np.isin(self.key >> _CODE_BITS, rows))

    def usual_of(self, rows: Column, codes: Column) -> Column:
        """Return the usual seconds for each byte of these kinds, or infinity if that is not known yet."""
        return np.asarray(np.append(self.usual_s, np.inf)[self.find(rows.astype(np.int64) << _CODE_BITS | codes)])
