"""Where links keep no counters, as on NVLink: which communicators are slow, and what they share.

The last member to come to an operation waits for nobody, so its time is the transfer's. That is compared with like
operations in the communicator's own past, and in communicators of the same shape.
"""

import math
from typing import NamedTuple

import numpy as np

from ...state.columns import Column, marked, run_starts
from ...state.history import Stretch
from ...state.ranks import Rank
from ...state.usual_times import size_of
from ..connectivity import components
from ..wording import MAX_EVIDENCE_LINES, listed
from ._drag import KEY, LASTING_S, LEAST_COST, Drag
from ._spending import stretches_in
from ._statistics import Shares, among_first, coverings, middles, onset
from ._view import Histories, View, beginning, columns, latest

# How many times slower. A GPU's transfer varies by half with the kernels beside it; gloo's depends on free cores.
_SLOWER_ON_GPU, _SLOWER_ON_HOST = 1.8, 6.0
# On the host, a smaller operation takes as long as its threads need to wake.
_LEAST_BYTES_ON_HOST = 1 << 18
_FEWEST_STRETCHES = 8
# Where no optimizer marks the steps, many stretches may be one step's luck. So it takes longer, or a larger ratio.
_UNMARKED = (12.0, 1.5), (40.0, 1.0)
_RANKS_CONSULTED = 8


class _Slow(NamedTuple):
    """Columns."""

    communicators: Column
    ratios: Column
    costs: Shares
    handicaps: Column  # how much slower than its likes each was even at its best

    def part(self, which: Column) -> "_Slow":
        return _Slow._make(column[which] for column in self)

    def reference(self, place: int) -> str:
        return "in like communicators" if self.handicaps[place] ** 2 > self.ratios[place] else "before"


def find_slow_transfers(view: View) -> Drag | None:
    if not (parts := [part for histories in view.histories(_judged(view)) if (part := _slow_ones(view, histories))]):
        return None
    slow = _Slow._make(map(np.concatenate, zip(*parts, strict=True)))
    slow = slow.part(np.lexsort((slow.communicators, -slow.costs)))
    known: Drag | None = view.memory.get(KEY)
    if not len(slow.costs) or slow.costs[0] < LEAST_COST / (2 if known else 1):
        return None
    # A fault that slows one communicator enough to matter is best placed by all that it slows.
    ratio = float(slow.ratios[0])
    slow = slow.part(slow.ratios**2 >= ratio)
    table, slowed = view.job.communicator_table, view.job.communicator_table.at(slow.communicators)
    ranks = view.job.member_table.rank[view.members(slow.communicators)]
    places = np.arange(len(slowed)).repeat(table.size[slow.communicators])
    culprits, suspects = _shared(view, places, ranks)
    if known and known.culprits and not culprits and known.culprits <= suspects:
        culprits, suspects = known.culprits, frozenset()
    stretches = onset(_logs(latest(slowed[0]), slow.handicaps[0]), math.log(ratio))
    since, anchor = (known.since, known.anchor) if known else beginning(slowed[0], stretches)
    named = culprits | suspects
    return Drag(
        cost=min(float(np.bincount(ranks, slow.costs[places])[view.ranks_in(slowed[0])].max()), 1.0),
        ratio=ratio,
        since=since,
        anchor=anchor,
        slowed=tuple(slowed),
        culprits=culprits,
        suspects=suspects,
        symptom=f"makes transfers take {ratio:.1f} times as long as {slow.reference(0)}",
        evidence=tuple(
            f"In {one.label} ({listed(view.job.rank_table.at(view.ranks_in(one)))}), the last rank to come needs "
            f"{slow.ratios[place]:.1f} times as long as {slow.reference(place)}."
            for place, one in enumerate(slowed[:MAX_EVIDENCE_LINES])
        ),
        path=(
            f"Do like operations take longer once every member has come? Yes: in {len(slowed)} of {view.fresh.sum()} "
            "communicators, with no slow link to see.",
            f"What do those share? {listed(named).capitalize() if named else 'Nothing that narrows it down'}.",
        ),
    )


def _judged(view: View) -> Column:
    """A mask of communicators. gloo's times say less than TCP's counters, where there are any."""
    job, table = view.job, view.job.communicator_table
    if not len(job.flow_table) or not (view.fresh & ~table.gpu_clock).any():
        return np.asarray(view.fresh)
    counted = marked(job.flow_table.rank, len(job.ranks) + 1)[job.member_table.rank]
    return np.asarray(view.fresh & (table.gpu_clock | ~table.over(np.logical_or, counted)))


def _slow_ones(view: View, histories: Histories) -> _Slow | None:
    last_two = columns(Stretch, histories.cohort.stretches.recent(histories.rows, 2))
    kinds, gpu = last_two.kind[:, 0].astype(np.int64), view.job.communicator_table.gpu_clock[histories.communicators]
    if not (compared := (kinds > 0) & (gpu | (size_of(kinds) >= _LEAST_BYTES_ON_HOST))).any():
        return None
    limits = np.where(gpu, _SLOWER_ON_GPU, _SLOWER_ON_HOST) ** (0.6 if KEY in view.memory else 1)
    handicaps = _handicaps(view, histories, kinds) if len(kinds) > 1 else np.ones(1)
    screened = compared & (last_two.shortest_s * (handicaps / limits**0.5)[:, None] >= last_two.usual_s).any(axis=1)
    if not (screened := screened & (view.lengths[histories.communicators] >= _FEWEST_STRETCHES)).any():
        return None
    return _test(view, histories.part(screened), handicaps[screened], limits[screened])


def _handicaps(view: View, histories: Histories, kinds: Column) -> Column:
    table, (cohort, communicators, rows) = view.job.communicator_table, histories
    usuals, handicaps = cohort.kinds.usual_of(rows, kinds), np.ones(len(rows))
    if len(learnt := (usuals < np.inf).nonzero()[0]) < 2:
        return handicaps
    ranks = view.job.member_table.rank[table.first[communicators[learnt], None] + np.arange(cohort.size)]
    hosts, numbers = np.sort(view.job.rank_table.host[ranks]), view.job.rank_table.number
    # Those with one role in a layout have their ranks equally far apart.
    strides, crossings = numbers[ranks[:, -1]] - numbers[ranks[:, 0]], (hosts[:, 1:] != hosts[:, :-1]).sum(axis=1)
    shapes = np.array([strides, crossings, table.gpu_clock[communicators[learnt]], kinds[learnt]])
    order = np.lexsort((usuals[learnt], *shapes))
    learnt, shapes = learnt[order], shapes[:, order]
    bounds = np.concatenate([[True], (shapes[:, 1:] != shapes[:, :-1]).any(axis=0), [True]]).nonzero()[0]
    typical = usuals[learnt[(bounds[:-1] + bounds[1:] - 1) // 2]].repeat(bounds[1:] - bounds[:-1])
    handicaps[learnt] = np.maximum(usuals[learnt] / typical, 1)
    return handicaps


def _test(view: View, histories: Histories, handicaps: Column, limits: Column) -> _Slow | None:
    (cohort, communicators, rows), lengths = histories, view.lengths[histories.communicators]
    stepping = columns(Stretch, cohort.stretches.back(rows)).steps > 0
    tests = [(stepping, LASTING_S, 1.0), *((~stepping, span_s, more) for span_s, more in _UNMARKED)]
    tests = [test for test in tests if test[0].any()]
    stretches = columns(Stretch, cohort.stretches.recent(rows, stretches_in(tests[-1][1])))
    logs, counts, levels = _logs(stretches, handicaps[:, None]), np.zeros(len(rows), np.intp), np.zeros(len(rows))
    for which, span_s, more in tests:
        count, level, lasting = _lasting(logs, stretches.seconds, lengths, span_s)
        found = which & lasting & (level >= np.log(limits * more)) & (counts == 0)
        counts[found], levels[found] = count[found], level[found]
    if not (found := counts > 0).any():
        return None
    lower, upper = middles(stretches.least_busy_s[found] / np.maximum(stretches.seconds[found], 1e-6), counts[found])
    ratios = np.exp(levels[found])
    slow = _Slow(communicators[found], ratios, (lower + upper) / 2 * (1 - 1 / ratios), handicaps[found])
    # The threads that drive a transfer need cores too.
    members = view.job.communicator_table.first[slow.communicators, None] + np.arange(cohort.size)[:_RANKS_CONSULTED]
    queueing = view.delays(view.job.member_table.rank[members.ravel()], LASTING_S)[1].reshape(members.shape)
    return slow.part(slow.costs >= 3 * queueing.mean(axis=1))


def _logs(stretches: Stretch, handicaps: Column) -> Shares:
    """Of how many times as long as usual the transfers took."""
    return np.asarray(np.log(np.maximum(stretches.shortest_s * handicaps, 1e-9) / np.maximum(stretches.usual_s, 1e-9)))


def _lasting(logs: Shares, seconds: Shares, lengths: Column, span_s: float) -> tuple[Column, Shares, Column]:
    """The stretches that make up `span_s`, their usual log of the ratio, and whether nearly all are that slow."""
    counts = np.maximum(coverings(seconds, lengths, span_s), _FEWEST_STRETCHES)
    inside, (levels, _) = among_first(counts, logs), middles(logs, counts)
    faster = ((logs < levels[:, None] / 2) & inside).sum(axis=1)
    return counts, levels, ((seconds * inside).sum(axis=1) >= 0.99 * span_s) & (faster <= counts // 8)


def _shared(view: View, places: Column, ranks: Column) -> tuple[frozenset[Rank], frozenset[Rank]]:
    """Culprits and suspects. A rank is convicted if it is all that several slow communicators have in common.

    For each member of those, `places` has its communicator's place among them.
    """
    count, starts = len(view.job.ranks), run_starts(places)
    cluster_of = components(count, ranks[starts][places], ranks)
    communicators = np.bincount(cluster_of[ranks[starts]], minlength=count)[cluster_of]
    common = (np.bincount(ranks, minlength=count) == communicators) & (communicators > 0)
    alone = np.bincount(cluster_of, common)[cluster_of] == 1
    # Listing most of a job is no answer.
    suspects = view.job.rank_table.at(common & ~alone) if 2 * (common & ~alone).sum() <= count else []
    return frozenset(view.job.rank_table.at(common & alone)), frozenset(suspects)
