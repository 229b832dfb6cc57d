"""Compares one rank's work with its peers' over time, as far back as the history goes."""

from typing import Any, NamedTuple

import numpy as np

from ....state.history import Window
from ....state.ranks import Communicator
from ....state.vitals import MAX_READINGS
from ...stall_limit import MIN_STALL_LIMIT_S
from .lateness import Lateness
from .statistics import Shares, covering, median, sample
from .view import View, columns, rows_of

_PEERS_SAMPLED = 16
# Peers count as computing for at least this share of a window, which keeps the ratio finite.
_MIN_COMPUTING = 0.1
# A delay past the stall limit that is this many times the rest of its step is other work, such as a rollout.
_PAUSE_RATIO = 4.5


class Comparison(NamedTuple):
    """Series with an entry for each window, oldest first. A step is an operation if the job has no optimizer."""

    slower: Shares  # the share by which the rank works longer than its peers
    own_s: Shares  # this and the next two are seconds in each step
    peers_s: Shares
    step_s: Shares
    operations: Shares  # in each step
    seconds: Shares
    recent: int  # how many of the last entries follow each other with no gap; earlier ones are a thin sample

    def covering(self, span_s: float) -> int:
        """Return how many of the last entries add up to about `span_s`."""
        return covering(self.seconds[-self.recent :], span_s) if self.recent else 0


def compare(view: View, late: Lateness, *, by_gap: bool) -> Comparison:
    """Compare a late rank with its peers, by their time outside operations or by each step's longest gap."""
    return _by_gap(view, late) if by_gap else _by_window(late)


def whole_steps(communicator: Communicator, members: Shares) -> tuple[Any, Shares, int]:
    """Return a Window of arrays, these members' seconds outside operations, and how many of the windows are recent.

    Until a job's first optimizer step, its windows are parts of that step. Those are left out once it has stepped.
    """
    history = communicator.history
    rows, idle_s = history.with_past(members)
    steps = columns(Window, rows).steps
    kept = (steps > 0) == steps[-1:].any()
    if not kept.all():
        kept[: np.flatnonzero(~kept)[-1] + 2] = False  # the window in which the first step ended is a part too
    return columns(Window, rows[kept]), idle_s[kept], min(int(kept.sum()), len(history.windows))


def compared_members(late: Lateness) -> Shares:
    """Return the late rank's local rank in its communicator, and then those of some peers, if it has any there."""
    assert late.communicator is not None
    if not late.by_gap:
        return np.append(late.excess.column, sample(late.excess.typical, _PEERS_SAMPLED))
    own = [one.local_rank for one in late.rank.members.values() if one.communicator is late.communicator]
    return np.append(own, sample(np.delete(np.arange(late.communicator.size), own), _PEERS_SAMPLED)).astype(np.intp)


def is_pause(delay_s: Shares, rest_s: Shares) -> Shares:
    """Return a mask of the delays that dwarf the rest of their steps."""
    return np.asarray((delay_s >= MIN_STALL_LIMIT_S) & (delay_s >= _PAUSE_RATIO * rest_s))


def _by_window(late: Lateness) -> Comparison:
    assert late.communicator is not None
    members = compared_members(late) if late.communicator.history.windows else np.zeros(2, np.intp)
    windows, idle_s, recent = whole_steps(late.communicator, members)
    own_s, peers_s, seconds = idle_s[:, 0], idle_s[:, 1:].mean(axis=1), np.maximum(windows.seconds, 1e-6)
    steps = np.maximum(np.where(windows.steps, windows.steps, windows.operations), 1)
    # Under overlap, the peers' time outside operations says little about their work.
    work_s = seconds if late.overlapped else np.maximum(peers_s, _MIN_COMPUTING * seconds)
    each = own_s / steps, peers_s / steps, seconds / steps, windows.operations / steps
    return Comparison((own_s - peers_s) / work_s, *each, seconds, recent)


def _by_gap(view: View, late: Lateness) -> Comparison:
    paces, lengths = view.paces(rows_of([late.rank, *late.peers]), MAX_READINGS)
    kept = slice(max(int(lengths.min()), 0))
    steps = np.maximum(paces.steps[:, kept], 1)
    gaps_s = np.maximum(paces.longest_gap_s[:, kept] / steps, 1e-9)[:, ::-1]
    seconds, steps = paces.clock_s[0, kept][::-1], steps[0, ::-1]
    own_s, peers_s, operations = gaps_s[0], median(gaps_s[1:]), paces.operations[0, kept][::-1] / steps
    return Comparison(np.log(own_s / peers_s), own_s, peers_s, seconds / steps, operations, seconds, len(seconds))
