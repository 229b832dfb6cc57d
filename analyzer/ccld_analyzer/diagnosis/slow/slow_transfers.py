"""The rule for slow transfers on links that have no counters, such as NVLink. It blames what slow communicators share.

The last member to reach an operation waits for nobody, so its time is the transfer time. That is compared with
operations of the same type and size, in the communicator's own past and in communicators of the same shape.
"""

import math
from typing import NamedTuple

import numpy as np

from ...state.columns import Column, marked, run_starts
from ...state.history import Window
from ...state.usual_times import size_of
from ..connectivity import components
from ..wording import MAX_EVIDENCE_LINES, counted, listed
from .measures.bottleneck import BOTTLENECK, BOTTLENECK_S, MIN_BOTTLENECK_COST, Blame, Bottleneck, keep_culprits
from .measures.statistics import Shares, among_first, covering, coverings, middles, onset
from .measures.step_waits import WAITS_TO_LAST, longest_wait_s
from .measures.time_shares import windows_in
from .measures.view import Histories, View, columns, latest, start_of

# How many times slower than usual. A GPU's transfers vary by half with other kernels; gloo's depend on free cores.
_SLOWER_ON_GPU, _SLOWER_ON_HOST = 1.8, 6.0
# On the host, a smaller operation's time is mostly the time that its threads need to wake.
_MIN_BYTES_ON_HOST = 1 << 18
_MIN_WINDOWS = 8
# With no optimizer to mark the steps, many windows may be one unlucky step. Pairs of seconds and extra ratio.
_STEPLESS_TESTS = (12.0, 1.5), (40.0, 1.0)
_RANKS_SAMPLED, _MAX_CHECKED = 8, 16


class _Slow(NamedTuple):
    """Slow communicators, as columns."""

    communicators: Column
    ratios: Column
    costs: Shares
    offsets: Column  # how many times slower than similar communicators each was, even at its best

    def part(self, which: Column) -> "_Slow":
        return _Slow._make(column[which] for column in self)

    def reference(self, place: int) -> str:
        return "in similar communicators" if self.offsets[place] ** 2 > self.ratios[place] else "before"


def find_slow_transfers(view: View) -> Bottleneck | None:
    if not (parts := [part for histories in view.histories(_judged(view)) if (part := _slow_ones(view, histories))]):
        return None
    slow = _Slow._make(map(np.concatenate, zip(*parts, strict=True)))
    slow = slow.part(np.lexsort((slow.communicators, -slow.costs)))
    known: Bottleneck | None = view.memory.get(BOTTLENECK)
    slow = slow if known else slow.part(_have_repeated(view, slow))
    if not len(slow.costs) or slow.costs[0] < MIN_BOTTLENECK_COST / (2 if known else 1):
        return None
    # Once one communicator costs enough, every communicator that is similarly slow helps to locate the fault.
    ratio = float(slow.ratios[0])
    slow = slow.part(slow.ratios**2 >= ratio)
    table, slowed = view.job.communicator_table, view.job.communicator_table.at(slow.communicators)
    ranks = view.job.member_table.rank[view.members(slow.communicators)]
    places = np.arange(len(slowed)).repeat(table.size[slow.communicators])
    culprits, suspects = keep_culprits(known, *_blame(view, places, ranks))
    windows = onset(_logs(latest(slowed[0]), slow.offsets[0]), math.log(ratio))
    named = culprits | suspects
    return Bottleneck(
        cost=min(float(np.bincount(ranks, slow.costs[places])[view.ranks_in(slowed[0])].max()), 1.0),
        ratio=ratio,
        start=known.start if known else start_of(slowed[0], windows),
        slowed=tuple(slowed),
        culprits=culprits,
        suspects=suspects,
        symptom=f"makes transfers take {ratio:.1f} times as long as {slow.reference(0)}",
        evidence=tuple(
            f"In {one.label} ({listed(view.job.rank_table.at(view.ranks_in(one)))}), the last rank to arrive takes "
            f"{slow.ratios[place]:.1f} times as long as {slow.reference(place)}."
            for place, one in enumerate(slowed[:MAX_EVIDENCE_LINES])
        ),
        path=(
            "After all ranks arrive, are operations of the same type and size slower than usual? Yes: in "
            f"{len(slowed)} of {counted(int(view.fresh.sum()), 'communicator')}. No link's counters show why.",
            f"Do the slow communicators point to a few ranks? {f'Yes: {listed(named)}' if named else 'No'}.",
        ),
    )


def _have_repeated(view: View, slow: _Slow) -> Column:
    """Return a mask of the communicators that were slow in several steps. With no optimizer, few windows show that."""
    repeated = np.ones(len(slow.costs), bool)
    for place, communicator in enumerate(view.job.communicator_table.at(slow.communicators[:_MAX_CHECKED])):
        if not (windows := latest(communicator)).steps[-1]:
            span_s = WAITS_TO_LAST * longest_wait_s(next(iter(communicator.members.values())).rank)
            logs = _logs(windows, slow.offsets[place])[-max(covering(windows.seconds, span_s), 1) :]
            repeated[place] = np.quantile(logs, 1 / WAITS_TO_LAST) >= math.log(_SLOWER_ON_GPU)
    # The rest cost less, and count only beside one that was checked.
    return np.asarray(repeated & repeated[:_MAX_CHECKED].any())


def _judged(view: View) -> Column:
    """Return a mask of the communicators to test. gloo's are skipped if TCP's counters, which say more, cover them."""
    job, table = view.job, view.job.communicator_table
    if not len(job.flow_table) or not (view.fresh & ~table.gpu_clock).any():
        return np.asarray(view.fresh)
    has_flows = marked(job.flow_table.rank, len(job.ranks) + 1)[job.member_table.rank]
    return np.asarray(view.fresh & (table.gpu_clock | ~table.over(np.logical_or, has_flows)))


def _slow_ones(view: View, histories: Histories) -> _Slow | None:
    last_two = columns(Window, histories.cohort.windows.recent(histories.rows, 2))
    kinds, gpu = last_two.kind[:, 0].astype(np.int64), view.job.communicator_table.gpu_clock[histories.communicators]
    if not (compared := (kinds > 0) & (gpu | (size_of(kinds) >= _MIN_BYTES_ON_HOST))).any():
        return None
    limits = np.where(gpu, _SLOWER_ON_GPU, _SLOWER_ON_HOST) ** (0.6 if BOTTLENECK in view.memory else 1)
    offsets = _offsets(view, histories, kinds) if len(kinds) > 1 else np.ones(1)
    screened = compared & (last_two.shortest_s * (offsets / limits**0.5)[:, None] >= last_two.usual_s).any(axis=1)
    if not (screened := screened & (view.lengths[histories.communicators] >= _MIN_WINDOWS)).any():
        return None
    return _test(view, histories.part(screened), offsets[screened], limits[screened])


def _offsets(view: View, histories: Histories, kinds: Column) -> Column:
    """Return how many times longer each communicator's usual time is than the median of similar communicators."""
    table, (cohort, communicators, rows) = view.job.communicator_table, histories
    usuals, offsets = cohort.kinds.usual_of(rows, kinds), np.ones(len(rows))
    if len(learnt := (usuals < np.inf).nonzero()[0]) < 2:
        return offsets
    ranks = view.job.member_table.rank[table.first[communicators[learnt], None] + np.arange(cohort.size)]
    hosts, numbers = np.sort(view.job.rank_table.host[ranks]), view.job.rank_table.number
    # Communicators with the same role in a layout have the same distance between their ranks.
    strides, crossings = numbers[ranks[:, -1]] - numbers[ranks[:, 0]], (hosts[:, 1:] != hosts[:, :-1]).sum(axis=1)
    shapes = np.array([strides, crossings, table.gpu_clock[communicators[learnt]], kinds[learnt]])
    order = np.lexsort((usuals[learnt], *shapes))
    learnt, shapes = learnt[order], shapes[:, order]
    bounds = np.concatenate([[True], (shapes[:, 1:] != shapes[:, :-1]).any(axis=0), [True]]).nonzero()[0]
    typical = usuals[learnt[(bounds[:-1] + bounds[1:] - 1) // 2]].repeat(bounds[1:] - bounds[:-1])
    offsets[learnt] = np.maximum(usuals[learnt] / typical, 1)
    return offsets


def _test(view: View, histories: Histories, offsets: Column, limits: Column) -> _Slow | None:
    (cohort, communicators, rows), lengths = histories, view.lengths[histories.communicators]
    stepping = columns(Window, cohort.windows.back(rows)).steps > 0
    tests = [(stepping, BOTTLENECK_S, 1.0), *((~stepping, span_s, more) for span_s, more in _STEPLESS_TESTS)]
    tests = [test for test in tests if test[0].any()]
    windows = columns(Window, cohort.windows.recent(rows, windows_in(tests[-1][1])))
    logs, counts, levels = _logs(windows, offsets[:, None]), np.zeros(len(rows), np.intp), np.zeros(len(rows))
    for which, span_s, more in tests:
        count, level, lasting = _lasting(logs, windows.seconds, lengths, span_s)
        found = which & lasting & (level >= np.log(limits * more)) & (counts == 0)
        counts[found], levels[found] = count[found], level[found]
    if not (found := counts > 0).any():
        return None
    lower, upper = middles(windows.least_busy_s[found] / np.maximum(windows.seconds[found], 1e-6), counts[found])
    ratios = np.exp(levels[found])
    slow = _Slow(communicators[found], ratios, (lower + upper) / 2 * (1 - 1 / ratios), offsets[found])
    # The threads that drive a transfer also need cores, so discard what a shortage of cores may explain.
    members = view.job.communicator_table.first[slow.communicators, None] + np.arange(cohort.size)[:_RANKS_SAMPLED]
    queueing = view.delays(view.job.member_table.rank[members.ravel()], BOTTLENECK_S)[1].reshape(members.shape)
    return slow.part(slow.costs >= 3 * queueing.mean(axis=1))


def _logs(windows: Window, offsets: Column) -> Shares:
    """Return the log of each window's transfer time over the usual time."""
    return np.asarray(np.log(np.maximum(windows.shortest_s * offsets, 1e-9) / np.maximum(windows.usual_s, 1e-9)))


def _lasting(logs: Shares, seconds: Shares, lengths: Column, span_s: float) -> tuple[Column, Shares, Column]:
    """Return how many windows cover `span_s`, their median log ratio, and whether nearly all of them are that slow."""
    counts = np.maximum(coverings(seconds, lengths, span_s), _MIN_WINDOWS)
    inside, (levels, _) = among_first(counts, logs), middles(logs, counts)
    faster = ((logs < levels[:, None] / 2) & inside).sum(axis=1)
    return counts, levels, ((seconds * inside).sum(axis=1) >= 0.99 * span_s) & (faster <= counts // 8)


def _blame(view: View, places: Column, ranks: Column) -> Blame:
    """Return culprits and suspects. A rank is a culprit if it is the only one that several slow communicators share.

    `ranks` and `places` give each member's rank, and the index of its communicator among the slow ones.
    """
    count, starts = len(view.job.ranks), run_starts(places)
    cluster_of = components(count, ranks[starts][places], ranks)
    communicators = np.bincount(cluster_of[ranks[starts]], minlength=count)[cluster_of]
    common = (np.bincount(ranks, minlength=count) == communicators) & (communicators > 0)
    alone = np.bincount(cluster_of, common)[cluster_of] == 1
    # A list of most of the job's ranks would not help.
    suspects = view.job.rank_table.at(common & ~alone) if 2 * (common & ~alone).sum() <= count else []
    return frozenset(view.job.rank_table.at(common & alone)), frozenset(suspects)
