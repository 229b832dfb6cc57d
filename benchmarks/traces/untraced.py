"""Waits that a trace leaves out and a probe would have seen, found from the communication rows alone.

After its last backward pass, the last stage averages the loss over the replicas, and the rank that logs it waits for
that too. Neither has a row, so the waits would pass for work, and the logging rank for a straggler. They show as
ranks that left the pipeline far apart and yet all begin their next operation at one moment.
"""

import numpy as np

from .reading import LOSS_MEAN, LOSS_RECV, OPTYPES

# Ranks that one operation releases go on within this time, as far as the trace's clocks agree.
_TOGETHER_NS = 5_000_000
# Of the steps, for it to be no chance.
_OFTEN = 0.25
_EXCHANGES = [place for place, optype in enumerate(OPTYPES.values()) if optype.towards]


def with_loss_waits(rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    ranks, firsts, rank_of = np.unique(rows["rank"], return_index=True, return_inverse=True)
    stages = rows["stage"][firsts]
    left_ns, resumed_ns = _pauses(rows, rank_of, len(ranks))
    seen, last = (left_ns > 0) & (resumed_ns > 0), stages == stages.max()
    together = seen[last].all(axis=0) & (np.ptp(resumed_ns[last], axis=0) < _TOGETHER_NS)
    if (together & (np.ptp(left_ns[last], axis=0) > 2 * _TOGETHER_NS)).mean() < _OFTEN:
        return rows, []
    waited = seen & together & (np.abs(resumed_ns - np.median(resumed_ns[last], axis=0)) < _TOGETHER_NS)
    waited[waited.mean(axis=1) < _OFTEN] = False
    for stage in np.unique(stages[~last]):
        # An earlier stage has one more backward pass to make first, taken to be as long as its peers'.
        own = stages == stage
        left_ns[own] += np.median(resumed_ns[own] - left_ns[own], axis=0).astype(np.int64)
    waited[~last] &= (left_ns < resumed_ns - _TOGETHER_NS)[~last]
    places, steps = np.nonzero(waited)
    added = rows[firsts[places]]
    added["optype"], added["step"] = np.where(last[places], LOSS_MEAN, LOSS_RECV), steps
    added["start_ns"], added["end_ns"] = left_ns[waited], resumed_ns[waited]
    note = f"Added {len(added):,} waits for the mean loss, which have no rows; --as-traced leaves them out."
    return np.concatenate([rows, added]), [note]


def _pauses(rows, rank_of, ranks):
    """By rank and step: when its last send or receive ended, and when its next operation began. 0 for none."""
    places, exchanged = np.stack([rank_of, rows["step"]]), np.isin(rows["optype"], _EXCHANGES)
    left_ns = np.zeros((ranks, rows["step"].max() + 1), np.int64)
    np.maximum.at(left_ns, tuple(places[:, exchanged]), rows["end_ns"][exchanged])
    later = ~exchanged & (rows["start_ns"] >= left_ns[tuple(places)])
    resumed_ns = np.full_like(left_ns, never := np.iinfo(np.int64).max)
    np.minimum.at(resumed_ns, tuple(places[:, later]), rows["start_ns"][later])
    return left_ns, np.where(resumed_ns == never, 0, resumed_ns)
