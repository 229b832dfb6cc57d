"""Compares the slips of replicas, which their hooks note, and finds those that only some of the replicas made."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ccld_proto import tables
from ccld_proto.tables import DROPPED_PASS, EMPTY_STEP, LONE_STEP, ODD_PASS, ODD_STEP, SKIPPED_STEP

from ...state.columns import Column, run_starts
from ...state.job import Job
from ...state.ranks import Rank

# The kinds of slip in which a rank left out a backward pass.
SKIPPED_BATCHES = frozenset({LONE_STEP, EMPTY_STEP, DROPPED_PASS})
_NO_STEP, _SURPLUS_STEP, _SURPLUS_PASS = range(3)
_CALL_BITS = 32


@dataclass(frozen=True)
class Slip:
    """Some replicas left their routine at one call of their communicator, and the others kept to it."""

    kind: int
    communicator: int  # its id
    call: int
    step: int
    slipped: frozenset[Rank]
    others: frozenset[Rank]


def unshared_slips(job: Job) -> Iterator[Slip]:
    """Yield the slips that some replicas are known not to have made, the earliest of each communicator first."""
    latest = job.rank_table.declared.get(tables.SLIPS)
    if latest is None or not latest.values["call0"].any():
        return
    rows = np.flatnonzero(latest.values["communicator"])
    rows = rows[latest.values["communicator"][rows].argsort(kind="stable")]
    values = latest.values.take(rows)
    starts = run_starts(values["communicator"])
    firsts, group = np.flatnonzero(starts), starts.cumsum() - 1
    sizes = np.diff(firsts, append=len(rows))

    def over(function: np.ufunc, name: str) -> Column:
        return np.asarray(function.reduceat(values[name], firsts)[group, None])

    calls, whats = (
        np.array([values[f"{name}{place}"] for place in range(tables.SLIPS_KEPT)], np.int64).T
        for name in ("call", "what")
    )
    kinds = whats & 7
    families = np.select([kinds == SKIPPED_STEP, kinds >= DROPPED_PASS], [_NO_STEP, _SURPLUS_PASS], _SURPLUS_STEP)
    after = np.where(families == _SURPLUS_PASS, over(np.maximum, "passes_after"), over(np.maximum, "steps_after"))
    known = (calls > after) & (over(np.maximum, "size") == sizes[group, None])
    keys = (group[:, None] << _CALL_BITS | calls) << 2 | families
    sure = known & (kinds != 0) & (kinds != ODD_STEP) & (kinds != ODD_PASS)
    # A rank that stepped with no reduction may never reach another, so it need not have passed its own slip.
    latest_step = (families == _SURPLUS_STEP) & (calls > values["reached"][:, None])
    sure &= (calls <= over(np.minimum, "reached")) | latest_step
    if not sure.any():
        return
    # A rank may list two slips of one family at one call, and counts once.
    own = np.sort(np.where(known, keys, -1), axis=1)
    found, makers = np.unique(own[np.diff(own, axis=1, prepend=-1) > 0], return_counts=True)
    unshared = found[(makers < sizes[found >> _CALL_BITS + 2]) & np.isin(found, keys[sure])]
    for key in unshared.tolist():
        place = key >> _CALL_BITS + 2
        part = slice(firsts[place], firsts[place] + sizes[place])
        same = keys[part] == key
        made, call = same & sure[part], key >> 2 & (1 << _CALL_BITS) - 1
        if (values["reached"][part][~same.any(axis=1)] < call).any():
            continue
        what = int(whats[part][made].min())
        yield Slip(
            what & 7,
            int(values["communicator"][part][0]),
            call,
            what >> 3,
            frozenset(job.rank_table.at(rows[part][made.any(axis=1)])),
            frozenset(job.rank_table.at(rows[part][~same.any(axis=1)])),
        )
