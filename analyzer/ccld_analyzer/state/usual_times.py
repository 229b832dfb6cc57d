"""How long each kind of symmetric operation usually takes in each communicator of a cohort."""

import numpy as np

from .columns import Column, Sorted, column, distinct, marked, run_starts
from .operations import function_code

# A kind is an operation's function, and below that its size to a quarter of an octave.
_SIZE_BITS, _CODE_BITS = 8, 12
_MOST_KINDS = 256
# The usual time of a kind of operation is the least median of so many stretches, so a fault never becomes usual.
_RUN = 7
# In these every member sends its share and waits for all the others, so the last to come sees only the transfer.
_SYMMETRIC = marked(np.array([function_code(name) for name in ("all_reduce", "all_gather", "reduce_scatter")]), 16)


def size_of(kinds: Column) -> Column:
    return np.asarray(2 ** ((kinds & (1 << _SIZE_BITS) - 1) / 4))


class Kinds(Sorted):
    """Keyed by the communicator's row in its cohort, and below that by the kind's code."""

    usual_s = column(np.float64, np.inf)  # for a byte
    _open = column(np.float64, shape=(2,))  # seconds and bytes, in the stretch under way
    _run = column(np.float64, shape=(_RUN,))
    _runs = column(np.int64)

    def places(self, rows: Column, functions: Column, sizes: Column) -> Column:
        """Of these operations' kinds, or -1 for one that is not compared. They hold until the next call."""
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
            self.insert(new[earlier < _MOST_KINDS])
            places = self.find(keys)
        return places

    def add(self, places: Column, seconds_and_bytes: Column) -> None:
        if not (compared := places >= 0).any():
            return
        for field in range(2):
            self._open[:, field] += np.bincount(places[compared], seconds_and_bytes[compared, field], len(self))

    def close(self, rows: Column, length: int) -> tuple[Column, Column, Column]:
        """Ends their stretches. For each: the time sampled, what it usually is, and the kind that took longest."""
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
        """Seconds for a byte, or infinity where that is not known yet."""
        return np.asarray(np.append(self.usual_s, np.inf)[self.find(rows.astype(np.int64) << _CODE_BITS | codes)])
