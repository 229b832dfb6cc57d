"""A period's operations by kind: their totals, and a few of each that the other members send too."""

from typing import NamedTuple

import numpy as np

from ccld_proto.v1 import _tables as tables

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
    records: Rows
    weights: Rows  # above 1 where each also stands for some that were dropped
    seconds: Rows
    exposed_s: Rows  # of those, with the rank waiting
    gaps_s: Rows  # since the rank went on from the call before


def kind_codes(functions: Rows, sizes: Rows, flags: Rows | int = 0) -> Rows:
    """A size that may differ between members does not count."""
    octaves = np.rint(4 * np.log2(np.maximum(sizes, 1))).clip(0, 255).astype(np.int64)
    return np.asarray(functions.astype(np.int64) << 8 | np.where(flags & layout.UNEVEN, 0, octaves))


def samples_of_a_kind(world_size: int, kinds: int) -> int:
    return max(min(_SAMPLES // max(world_size, 1), _MOST_SAMPLES) // kinds, _FEWEST_OF_A_KIND)


def by_kind(operations: Operations, world_size: int, *, on_gpu: bool) -> tuple[Rows, Rows]:
    """Rows of TOTAL and of SAMPLE."""
    records, weights, seconds, exposed_s, gaps_s = operations
    codes = kind_codes(records["function"], records["bytes"], records["flags"])
    keys, which = np.unique(records["communicator"].astype(np.int64) << 16 | codes, return_inverse=True)
    counts = np.bincount(which)
    if on_gpu:
        chained = gaps_s <= _GPU_GAP_S
    else:
        crowded_s = (_CROWDED_SHARE * np.bincount(which, seconds) / counts).clip(_HOST_GAP_S, _CROWDED_GAP_S)
        chained = gaps_s <= np.where(records["bytes"] <= _SMALL_BYTES, crowded_s[which], _HOST_GAP_S)
    totals = np.zeros(len(keys), tables.TOTAL)
    totals["communicator"], totals["kind"] = keys >> 16, keys & 0xFFFF
    for name, values in (
        ("operations", 1),
        ("bytes", records["bytes"]),
        ("duration_s", seconds),
        ("exposed_s", exposed_s),
        ("chained", chained),
        ("chained_s", chained * exposed_s),
        ("launch_s", chained * gaps_s),
    ):
        totals[name] = np.bincount(which, weights * values).clip(0, 1e30)
    wanted = samples_of_a_kind(world_size, len(keys))
    chosen = _sampled(records, wanted / counts[which])[-2 * max(_MOST_SAMPLES, MOST_KINDS) :]
    samples = np.zeros(len(chosen), tables.SAMPLE)
    samples["sequence"], samples["communicator"] = records["sequence"][chosen], records["communicator"][chosen]
    samples["kind"], samples["duration_s"], samples["exposed_s"] = codes[chosen], seconds[chosen], exposed_s[chosen]
    return totals.take(np.sort(np.argsort(-totals["duration_s"])[:MOST_KINDS])), samples


def _sampled(records: Rows, shares: Rows) -> Rows:
    """The places of about those shares of the collectives.

    Each number has a place between 0 and 1, so a member that takes a larger share takes all that another does. Unlike
    a stride, that falls on every operation of a step in turn.
    """
    collective = (records["function"] != layout.FUNCTION_SEND) & (records["function"] != layout.FUNCTION_RECV)
    return np.asarray((collective & (records["sequence"] * _GOLDEN / 2.0**64 < shares)).nonzero()[0])
