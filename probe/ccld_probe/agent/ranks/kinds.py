"""Totals and samples of one period's operations, grouped by kind: the function and the approximate size."""

from typing import NamedTuple

import numpy as np

from ccld_proto import codes, tables

from ..ring import layout
from ..ring.layout import Rows

# A gap up to this long is call overhead and not computation. Python takes about 20 µs to call NCCL, and several times
# that where gloo's threads share its cores.
_GPU_GAP_S, _HOST_GAP_S = 50e-6, 150e-6
# A small CPU operation is slow when it waits for a core, and then the next call waits too. So for those, the overhead
# may also be this share of the mean duration, up to a limit.
_SMALL_BYTES, _CROWDED_SHARE, _CROWDED_GAP_S = 32 << 10, 0.25, 1e-3
# For one rank and period. The kinds that took the most time are sent.
MAX_KINDS = 128
# Samples in one period: the total for a job, the max for a rank, and the min for a kind.
_SAMPLES, _MAX_SAMPLES, _MIN_SAMPLES_PER_KIND = 4096, 128, 2
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Operations(NamedTuple):
    """The fields of operation records that a period needs, as columns, which are smaller and faster than rows."""

    keys: Rows  # the communicator's number, with the kind's code in the low 16 bits
    sequence: Rows
    bytes: Rows
    step: Rows
    overlapping: Rows
    whole: Rows  # `own_ns` is the whole duration, and not only the wait at its end
    start_ns: Rows
    end_ns: Rows
    idle_ns: Rows
    own_ns: Rows

    @classmethod
    def of(cls, records: Rows, own_ns: Rows) -> "Operations":
        sizes, flags = records["bytes"].astype(np.float64), records["flags"].copy()
        keys = records["communicator"].astype(np.int64) << 16 | kind_codes(records["function"], sizes, flags)
        sequence, step, *times_ns = (
            records[name].copy() for name in ("sequence", "step", "start_ns", "end_ns", "idle_ns")
        )
        modes = flags & codes.OVERLAPPING != 0, flags & codes.DEFERRED == 0
        return cls._make((keys, sequence, sizes, step, *modes, *times_ns, own_ns))

    def between(self, first: int, end: int | None = None) -> "Operations":
        return Operations._make(column[first:end] for column in self)


def kind_codes(functions: Rows, sizes: Rows, flags: Rows | int = 0) -> Rows:
    """Return each operation's kind: its function and its size in quarter octaves, or size 0 if ranks' sizes differ."""
    octaves = np.rint(4 * np.log2(np.maximum(sizes, 1, dtype=np.float32)))
    size_codes = np.minimum(octaves, 255).astype(np.int32) * (flags & codes.UNEVEN == 0)
    return np.asarray(functions.astype(np.int32) << 8 | size_codes)


def samples_of_a_kind(world_size: int, kinds: int) -> int:
    return max(min(_SAMPLES // max(world_size, 1), _MAX_SAMPLES) // kinds, _MIN_SAMPLES_PER_KIND)


def by_kind(
    operations: Operations,
    weights: Rows | None,
    hidden_ns: Rows | None,
    gaps_ns: Rows,
    world_size: int,
    *,
    on_gpu: bool,
) -> tuple[Rows, Rows]:
    """Group operations by kind, and return their totals (TOTAL rows) and a sample of them (SAMPLE rows).

    A weight above 1 makes up for dropped records. `hidden_ns` is the time that overlapped with computation. `gaps_ns`
    is the time since the rank returned from the previous call.
    """
    ordered = np.sort(operations.keys)
    firsts = layout.run_starts(ordered)
    keys, counts = ordered[firsts], np.diff(firsts, append=len(ordered))
    which, own_ns = keys.searchsorted(operations.keys), operations.own_ns.astype(np.float64)
    exposed_ns = own_ns if hidden_ns is None else own_ns - hidden_ns

    def total(values: Rows, among: Rows | slice = slice(None)) -> Rows:
        weighted = values[among] if weights is None else values[among] * weights[among]
        return np.minimum(np.bincount(which[among], weighted, len(keys)), 1e30)

    totals = np.zeros(len(keys), tables.TOTAL)
    totals["communicator"], totals["kind"] = keys >> 16, keys & 0xFFFF
    totals["operations"] = counts if weights is None else np.bincount(which, weights)
    totals["bytes"], totals["duration_s"] = total(operations.bytes), total(own_ns) / 1e9
    totals["exposed_s"] = totals["duration_s"] if hidden_ns is None else total(exposed_ns) / 1e9
    longest_gaps_s = _GPU_GAP_S if on_gpu else _host_gaps_s(totals)[which]
    chained = ((gaps_ns <= longest_gaps_s * 1e9) & operations.whole).nonzero()[0]
    totals["chained"] = np.bincount(which[chained], None if weights is None else weights[chained], len(keys))
    totals["chained_s"], totals["launch_s"] = total(exposed_ns, chained) / 1e9, total(gaps_ns, chained) / 1e9
    collective = (keys >> 8 & 0xFF != codes.SEND) & (keys >> 8 & 0xFF != codes.RECV)
    shares = collective * samples_of_a_kind(world_size, len(keys)) / counts
    chosen = _sampled(operations.sequence, shares, which)[-2 * max(_MAX_SAMPLES, MAX_KINDS) :]
    samples, sample_keys = np.zeros(len(chosen), tables.SAMPLE), operations.keys[chosen]
    samples["sequence"], samples["communicator"] = operations.sequence[chosen], sample_keys >> 16
    samples["kind"], samples["duration_s"] = sample_keys & 0xFFFF, own_ns[chosen] * operations.whole[chosen] / 1e9
    samples["exposed_s"] = exposed_ns[chosen] / 1e9
    return totals.take(np.sort(np.argsort(-totals["duration_s"])[:MAX_KINDS])), samples


def _host_gaps_s(totals: Rows) -> Rows:
    crowded_s = (_CROWDED_SHARE * totals["duration_s"] / totals["operations"]).clip(_HOST_GAP_S, _CROWDED_GAP_S)
    return np.where(totals["bytes"] <= _SMALL_BYTES * totals["operations"], crowded_s, _HOST_GAP_S)


def _sampled(sequence: Rows, shares: Rows, which: Rows) -> Rows:
    """Return the indices of a sample with about the given share of each kind. `which` is each operation's kind.

    The choice goes by a hash of the sequence number, so a rank with a larger share samples every operation that a rank
    with a smaller share does. A fixed stride could miss the same operation in every step.
    """
    bounds = (np.minimum(shares, 1) * 2**32).astype(np.uint64)
    return np.asarray((sequence * _GOLDEN >> np.uint64(32) < bounds[which]).nonzero()[0])
