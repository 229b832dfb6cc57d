"""A period's operations by kind: their totals, and a few of each that the other members send too."""

from typing import NamedTuple

import numpy as np

from ccld_proto import tables

from . import _ring_format as layout
from ._ring_format import Rows

# A gap up to this long is the next call being made, and no computation. Python takes some 20 µs over a call to NCCL,
# and several times that where gloo's threads share its cores.
_GPU_GAP_S, _HOST_GAP_S = 50e-6, 150e-6
# A small operation that is slow on the host waits for cores, and then so does the call. So there the gap may also be
# this share of the mean operation of its kind, up to a limit.
_SMALL_BYTES, _CROWDED_SHARE, _CROWDED_GAP_S = 32 << 10, 0.25, 1e-3
# Of a rank in a period. Those that took longest go.
MOST_KINDS = 128
# For a whole job, and the bounds for each rank and for each kind.
_SAMPLES, _MOST_SAMPLES, _FEWEST_OF_A_KIND = 4096, 128, 2
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Operations(NamedTuple):
    """As much of their records as a period needs. Columns take half the memory, and far less time."""

    keys: Rows  # the communicator, and below that the kind's code
    sequence: Rows
    bytes: Rows
    step: Rows
    overlapping: Rows
    whole: Rows  # its own time is its duration, and not only the end of that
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
        manner = flags & layout.OVERLAPPING != 0, flags & layout.DEFERRED == 0
        return cls._make((keys, sequence, sizes, step, *manner, *times_ns, own_ns))

    def between(self, first: int, end: int | None = None) -> "Operations":
        return Operations._make(column[first:end] for column in self)


def kind_codes(functions: Rows, sizes: Rows, flags: Rows | int = 0) -> Rows:
    """A size that may differ between members does not count."""
    octaves = np.rint(4 * np.log2(np.maximum(sizes, 1, dtype=np.float32)))
    codes = np.minimum(octaves, 255).astype(np.int32) * (flags & layout.UNEVEN == 0)
    return np.asarray(functions.astype(np.int32) << 8 | codes)


def samples_of_a_kind(world_size: int, kinds: int) -> int:
    return max(min(_SAMPLES // max(world_size, 1), _MOST_SAMPLES) // kinds, _FEWEST_OF_A_KIND)


def by_kind(
    operations: Operations,
    weights: Rows | None,
    hidden_ns: Rows | None,
    gaps_ns: Rows,
    world_size: int,
    *,
    on_gpu: bool,
) -> tuple[Rows, Rows]:
    """Rows of TOTAL and of SAMPLE.

    `weights` are above 1 where each also stands for some that were dropped. `gaps_ns` are since the rank went on from
    the call before.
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
    collective = (keys >> 8 & 0xFF != layout.FUNCTION_SEND) & (keys >> 8 & 0xFF != layout.FUNCTION_RECV)
    shares = collective * samples_of_a_kind(world_size, len(keys)) / counts
    chosen = _sampled(operations.sequence, shares, which)[-2 * max(_MOST_SAMPLES, MOST_KINDS) :]
    samples, theirs = np.zeros(len(chosen), tables.SAMPLE), operations.keys[chosen]
    samples["sequence"], samples["communicator"] = operations.sequence[chosen], theirs >> 16
    samples["kind"], samples["duration_s"] = theirs & 0xFFFF, own_ns[chosen] * operations.whole[chosen] / 1e9
    samples["exposed_s"] = exposed_ns[chosen] / 1e9
    return totals.take(np.sort(np.argsort(-totals["duration_s"])[:MOST_KINDS])), samples


def _host_gaps_s(totals: Rows) -> Rows:
    crowded_s = (_CROWDED_SHARE * totals["duration_s"] / totals["operations"]).clip(_HOST_GAP_S, _CROWDED_GAP_S)
    return np.where(totals["bytes"] <= _SMALL_BYTES * totals["operations"], crowded_s, _HOST_GAP_S)


def _sampled(sequence: Rows, shares: Rows, which: Rows) -> Rows:
    """The places of about those shares of each kind.

    Each number has a place between 0 and 1, so a member that takes a larger share takes all that another does. Unlike
    a stride, that falls on every operation of a step in turn.
    """
    bounds = (np.minimum(shares, 1) * 2**32).astype(np.uint64)
    return np.asarray((sequence * _GOLDEN >> np.uint64(32) < bounds[which]).nonzero()[0])
