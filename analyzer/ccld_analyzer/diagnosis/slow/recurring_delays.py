"""The rule for a rank that has begun to be late in some of its steps, as when every tenth batch is slow to load.

The rules for steady lateness leave out such outliers. Delays that recur from the start are the job's own routine, such
as logging, and delays past the stall limit are pauses. Neither makes a straggler.
"""

import math
from typing import NamedTuple

import numpy as np

from ...state.ranks import Communicator
from ..stall_limit import MIN_STALL_LIMIT_S
from .measures.comparison import whole_steps
from .measures.excess import LASTING_S, Excess
from .measures.lateness import MIN_SLOWER, Grounds, Lateness, Reason, earliest, open_lateness
from .measures.overlap import delayed_by_other_rank
from .measures.rise import growth
from .measures.statistics import MIN_WINDOWS, Shares, lower_medians, median, sample, spread, worst
from .measures.time_shares import may_wait_unseen, waits_on_other_clock
from .measures.view import MAX_REASSESSED, View, start_of
from .onsets import UNCHANGED

# A review tests the few ranks that were latest in one of the last windows, if that was by this share of the window.
_MAX_TESTED, _WINDOWS_SCREENED, _MIN_DELAY = 3, 5, 0.08
_PEERS_SAMPLED = 8
# A typical delay must be this many deviations of the other windows. Half of it then counts as a delay.
_DEVIATIONS = 8.0
# This many delays must have come at regular intervals, or the second number at any, and lost this much time.
_REGULAR_DELAYS, _ANY_DELAYS, _MIN_LOST_S = 4, 8, 0.6
# The past must be free of delays for this many of their intervals. A gap as long ends the series.
_QUIET_INTERVALS = 2.5
# Delays in more of the windows than this are steady lateness.
_MAX_DELAYED = 0.75
# A rank's earlier delays, any one peer's, and pauses may each be this frequent beside its present delays.
_STRAY = 0.25
# This many earlier delays may be checkpoints. With more, chance must explain the present ones less often than this.
_CHECKPOINTS, _MAX_CHANCE = 2, 1e-9
# A delay is a pause from the stall limit on, which is this many steps if steps are long.
_PAUSE_STEPS = 1.5
# Overlap inflates a delay's cost, so a partner that explains this much of step time explains it all.
_PARTNER_COST = 0.08


class _Delays(NamedTuple):
    """One member's delays in a communicator's windows, oldest first."""

    seconds: Shares  # how much later than usual the member was, as far as that made the window longer
    delayed: Shares  # a mask of the windows that count
    noise_s: float
    usual_s: float  # the length of a typical delay


def find_recurring_delays(view: View) -> list[Lateness]:
    known = [late for late in view.remembered[:MAX_REASSESSED] if late.recurs]
    tested = {(late.communicator, late.excess.column) for late in known}
    tested |= {one for one in _screened(view) if not any(one[0].members[one[1]].rank is late.rank for late in known)}
    usable = [(group, column) for group, column in tested if group and group.members and view.comparable[group.row]]
    return list(filter(None, (_assess(view, *one) for one in sorted(usable, key=lambda one: (one[0].row, one[1])))))


def _screened(view: View) -> list[tuple[Communicator, int]]:
    found = []
    for cohort, communicators, rows in view.histories(view.comparable & (view.lengths >= 2 * MIN_WINDOWS)):
        places = cohort.recent(rows, _WINDOWS_SCREENED)
        idle_s = cohort.idle.reshape(-1, cohort.size).take(places, axis=0)
        above_s = idle_s - lower_medians(idle_s)
        # A member that is late in all of these windows is steadily late.
        shares = (above_s.max(axis=1) - above_s.min(axis=1).clip(0)) / cohort.seconds.take(places).min(axis=1)[
            :, None
        ].clip(1e-6)
        for place in worst(shares.max(axis=1), _MAX_TESTED).tolist():
            found += [
                (shares[place, one], communicators[place], one) for one in worst(shares[place], _MAX_TESTED).tolist()
            ]
    views = view.job.communicator_table.views
    return [(views[row], column) for share, row, column in sorted(found)[-_MAX_TESTED:] if share >= _MIN_DELAY]


def _delays(above_s: Shares, longer_s: Shares, recent: int) -> _Delays | None:
    """Find the windows in which a member's time above its peers' stands far out from its usual."""
    late_s = above_s - np.sort(above_s)[len(above_s) // 4]
    seconds = np.minimum(late_s, 2 * longer_s)
    usual_s = float(np.sort(seconds[-recent:])[-_REGULAR_DELAYS])
    if usual_s <= 0 or (delayed := seconds >= usual_s / 2).all():
        return None
    noise_s = spread(above_s[~delayed])
    return _Delays(seconds, delayed, noise_s, usual_s) if usual_s >= _DEVIATIONS * noise_s else None


def _assess(view: View, communicator: Communicator, column: int) -> Lateness | None:
    member, peers = (
        communicator.members[column],
        sample(np.delete(np.arange(communicator.size), column), _PEERS_SAMPLED),
    )
    windows, idle_s, recent = whole_steps(communicator, np.append(column, peers))
    if recent < 2 * MIN_WINDOWS:
        return None
    steps, peers_s = np.maximum(np.where(windows.steps, windows.steps, windows.operations), 1), median(idle_s[:, 1:].T)
    step_s = float(np.sort((windows.seconds / steps)[-recent:])[recent // 4])
    if not (delays := _delays(idle_s[:, 0] - peers_s, windows.seconds - steps * step_s, recent)):
        return None
    known = open_lateness(view, member.rank)
    known = known if known and known.grounds else None
    if not (count := _series_length(delays.delayed[-recent:], windows.seconds[-recent:], known=bool(known))):
        return None
    delayed, lengths_s = delays.delayed[-count:], delays.seconds[-count:][delays.delayed[-count:]]
    pauses = lengths_s >= max(MIN_STALL_LIMIT_S, _PAUSE_STEPS * step_s)
    # The cost is measured over whole intervals: from the end of the first delay to the end of the last.
    last = int(np.flatnonzero(delayed)[-1])
    span_s, lost_s = float(windows.seconds[-count:].sum()), float(lengths_s[1:][~pauses[1:]].sum())
    cost = min(lost_s / float(windows.seconds[-count:][1 : last + 1].sum()), 0.99)
    if cost < MIN_SLOWER * view.relax(known and known.key) or pauses.mean() >= _STRAY:
        return None
    if not known:
        others = (idle_s[-count:, 1:] - np.minimum(peers_s, idle_s[:, 0])[-count:, None] >= delays.usual_s / 2).sum(
            axis=0
        )
        if lost_s < _MIN_LOST_S or span_s < LASTING_S or others.max() > _STRAY * len(lengths_s):
            return None
        if not _has_onset(delays.delayed, count, recent, peers_s / steps):
            return None
        # Under overlap, the slowest rank of a step looks late by much of it. After a larger batch, all steps are long.
        seconds, each = windows.seconds[-count:], steps[-count:]
        longer_s = seconds - each * median((seconds / each)[~delayed])
        if median(longer_s[delayed]) < median(lengths_s) / 2:
            return None
    # Under overlap, a rank that waits for a slower partner has fewer operations running, and so looks late too.
    if waits_on_other_clock(view, member, span_s) or delayed_by_other_rank(
        view, member, span_s, min(cost, _PARTNER_COST)
    ):
        return None
    own, usual = (float(part[-count:].sum()) / span_s for part in (idle_s[:, 0], peers_s))
    unit, each = "steps" if windows.steps[-1] else "operations", steps[-count:][1 : last + 1].sum()
    every = f"{each / (len(lengths_s) - 1):.0f} {unit}"
    answer = f"it has begun to be {float(median(lengths_s)):.2g} s late about once in {every}"
    errors = delays.usual_s / max(delays.noise_s, delays.usual_s / 1000)
    return Lateness(
        rank=member.rank,
        communicator=communicator,
        peers=[communicator.members[peer].rank for peer in peers.tolist()],
        excess=Excess(column, count, cost, errors, _DEVIATIONS, peers, span_s),
        cost=cost,
        start=earliest(start_of(communicator, count), known),
        assessed_at=view.now,
        idle=(own, usual),
        certain=not may_wait_unseen(view, member, span_s),
        grounds=Grounds(Reason.RECURRING, answer),
    )


def _series_length(delayed: Shares, seconds: Shares, *, known: bool) -> int:
    """Return how many windows ago the series of delays that still goes on began, or 0 if there is none."""
    places, ends_s = np.flatnonzero(delayed), seconds.cumsum()
    if len(places) < _REGULAR_DELAYS:
        return 0
    intervals_s = np.diff(ends_s[places])
    longest_s = _QUIET_INTERVALS * float(np.sort(intervals_s)[math.ceil(0.6 * (len(intervals_s) - 1))])
    first = np.flatnonzero(intervals_s > longest_s).max(initial=-1) + 1
    places, intervals = places[first:], np.diff(places[first:])
    if ends_s[-1] - ends_s[places[-1]] > longest_s or len(places) < (2 if known else _REGULAR_DELAYS):
        return 0
    regular = known or len(places) >= _ANY_DELAYS or intervals.max() <= 1.25 * intervals.min() + 1
    return int(len(delayed) - places[0]) if regular and 1 / intervals.mean() <= _MAX_DELAYED else 0


def _has_onset(delayed: Shares, count: int, recent: int, peers_s: Shares) -> bool:
    """Return whether the member had next to no delays before the last `count` windows, in the same kind of steps."""
    places = np.flatnonzero(delayed[-count:])
    interval = places[-1] / (len(places) - 1)
    quiet = math.ceil(_QUIET_INTERVALS * interval)
    if recent - count < max(quiet, MIN_WINDOWS) or delayed[-count - quiet : -count].sum() > 0:
        return False
    if delayed[:-count].sum() > _CHECKPOINTS:  # it always had some, and these may be a run of bad luck
        chance = math.comb(count, len(places)) * float(delayed[:-count].mean()) ** len(places)
        if chance > _MAX_CHANCE:
            return False
    peers = growth(peers_s[-count - max(quiet, MIN_WINDOWS) : -count], peers_s[-count:])
    return bool(delayed[:-count].mean() <= _STRAY / interval and abs(peers.mean) - 2 * peers.error <= UNCHANGED)
