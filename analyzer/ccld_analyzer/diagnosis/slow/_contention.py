"""A host whose ranks share too few cores: they are ready to run, and the kernel has no core for them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ccld_proto.tables import CPU

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.columns import Column, marked
from ...state.ranks import Rank
from ...state.vitals import Usage
from ..finding import Finding
from ..wording import MAX_EVIDENCE_LINES, counted, listed, located
from ._overlap import overlapping
from ._overruns import overrun_shares
from ._spending import idle_shares
from ._statistics import Shares, lower_median, median, onset, sample, worst
from ._view import View, columns, usual_step

KEY = "contention"
_LASTING_S = 8.0
# The share of time that a rank waits for a core, and that the job loses by it. Less is common on any busy host.
_QUEUEING, _LEAST_COST = 0.12, 0.08
# With no rank that is spared, it takes this much of both, and either a better past or ranks that are pinned together.
_QUEUEING_ALL = 0.35
# Against its past alone it must last this long, since another job's start-up takes all of a host's cores for a while.
_LASTING_ALL_S = 45.0
# The part of a rank's lateness that queueing must explain. One that has more to do also queues more.
_EXPLAINED = 0.7
_PAST_S = 5.0
_PEERS_CONSULTED, _MAX_STAGES = 16, 32
_AT, _RUN_QUEUE_S = Usage._fields.index("at"), Usage._fields.index("run_queue_s")


class _Known(NamedTuple):
    since: float
    anchor: str
    before: tuple[float, float] | None  # a step's seconds and the share of queueing, where all ranks are held
    suspects: tuple[int, ...] = ()


def find_contention(view: View) -> Finding | None:
    known: _Known | None = view.memory.get(KEY)
    ease = 0.5 if known else 1.0
    held = _queueing(view, _QUEUEING * ease)  # by rank, as are `costs`; 0 for those that are not
    if not held.any():
        return None
    first, most = view.job.rank_table.views[held.argmax()], float(held.max())
    since = known.since if known else _onset(first, most)
    costs, before, shown_by = _beside_peers(view, held, ease), None, "peers"
    if not costs.any() and 2 * np.count_nonzero(held) > len(held):
        costs, shown_by = _pinned_together(view, held, ease), "pinning"
        if not costs.any() and view.now - since >= _LASTING_ALL_S:
            before, shown_by = known.before if known else _before(first, since), "past"
            step = usual_step(first, view.now - _LASTING_S)
            cost = min(1 - before[0] / step.clock_s, most - before[1]) if before and step else 0
            costs = (held > 0) * (cost if cost >= _QUEUEING_ALL * ease else 0.0)
    if not costs.any():
        return None
    anchor = known.anchor if known else f"cores:{first.number}:{first.operations}"
    return _finding(view, held, costs, _Known(since, anchor, before), shown_by)


def lately_short_of_cores(view: View) -> tuple[int, ...]:
    """A pause hides contention at once, and the lateness that it caused only later."""
    known: _Known | None = view.memory.get(KEY)
    return known.suspects if known else ()


def _queueing(view: View, least: float) -> Shares:
    """Each rank's share of time in the run queue, if that was at least so much in both halves of the last seconds."""
    table, usage, held = view.job.rank_table, view.job.rank_table.usage, np.zeros(len(view.job.ranks))
    ranks = (usage.count >= 3).nonzero()[0]
    ranks = ranks[usage.back(ranks, 0, _RUN_QUEUE_S) - usage.back(ranks, 8, _RUN_QUEUE_S) >= least * _LASTING_S / 4]
    if len(ranks):
        known_s = usage.back(ranks, 0, _AT) - usage.back(ranks, usage.depth, _AT)
        ranks = ranks[(known_s >= _LASTING_S) & ~(table.silent(view.now) | table.dead)[ranks]]
        whole, late = view.delays(ranks, _LASTING_S + 0.5)[1], view.delays(ranks, _LASTING_S / 2 + 0.5)[1]
        held[ranks] = whole * ((late >= least) & (2 * whole - late >= least))
    return held


def _beside_peers(view: View, held: Shares, ease: float) -> Shares:
    """What each costs that computes for longer than the ranks of its stage that queue least, and by about that."""
    costs, lateness = np.zeros(len(held)), overrun_shares if view.planned else idle_shares
    for stage in _worst_stages(view, held):
        queueing = view.delays(stage, _LASTING_S + 0.5)[1]
        spared = sample((queueing <= queueing.max() / 2.5).nonzero()[0], _PEERS_CONSULTED)
        if not len(spared):
            continue
        ranks = stage[held[stage] > 0]
        usual, idle = np.split(lateness(view, np.append(stage[spared], ranks), _LASTING_S), [len(spared)])
        if not (timed := ~np.isnan(usual)).any():
            continue
        late = idle - median(usual[timed]) - view.delays(ranks, _LASTING_S)[0]
        queued = held[ranks] - median(queueing[spared[timed]])
        late = np.where(overlapping(view, ranks), np.minimum(late, queued), late)
        explained = np.where(view.known_late[ranks], _EXPLAINED**0.5, _EXPLAINED * ease)
        costly = (np.minimum(late, queued) >= _LEAST_COST * ease) & (queued >= explained * late)
        costs[ranks[costly]] = late[costly]
    return costs


def _worst_stages(view: View, held: Shares) -> Iterator[Column]:
    for stages in (stages for stages in view.stages if stages.shape[1] > 1):
        most = held[stages].max(axis=1)
        yield from (stages[place] for place in worst(most, _MAX_STAGES) if most[place])


def _pinned_together(view: View, held: Shares, ease: float) -> Shares:
    """Those that may use fewer cores than there are of them on their host, which has more."""
    table = view.job.rank_table
    pinned = (table.pinned_cores > 0) & (table.pinned_cores < np.bincount(table.host, held > 0)[table.host])
    return np.asarray(held * (pinned & (held >= _QUEUEING_ALL * ease)))


def _series(rank: Rank) -> tuple[Column, Shares]:
    """When it was read, and its share of queueing up to each reading but the first."""
    usage = columns(Usage, rank.usage.array())
    return usage.at, np.diff(usage.run_queue_s) / np.diff(usage.at)


def _onset(rank: Rank, level: float) -> float:
    moments, shares = _series(rank)
    return float(moments[-1 - onset(shares, level)])


def _before(rank: Rank, since: float) -> tuple[float, float] | None:
    moments, shares = _series(rank)
    earlier, step = shares[moments[1:] <= since], usual_step(rank, -math.inf, since)
    if step is None or since - rank.paces[0].at < _PAST_S or not len(earlier):
        return None
    return step.clock_s, lower_median(earlier)


def _cpu_use(rank: Rank, now: float) -> str:
    """Return a sentence on the rank's own CPU use, which shows whether it or another process fills its cores."""
    if (cpu := rank.latest(CPU)) is None or now - cpu["received_at"] > _LASTING_S:
        return ""
    used, threads = cpu["used_millicores"] / 1000, counted(int(cpu["threads"]), "thread")
    return f" It uses {used:.1f} cores with {threads}, and may run on {counted(int(cpu['allowed_cores']), 'core')}."


def _finding(view: View, held: Shares, costs: Shares, known: _Known, shown_by: str) -> Finding:
    table, costly, cost = view.job.rank_table, costs > 0, float(costs.max())
    # The cause is the host's. Where the job has only that one, its ranks that wait for cores say more.
    hosts = marked(table.host[costly], table.host.max() + 1)
    suspects = hosts[table.host] if table.host.min() < table.host.max() else costly
    quoted = table.at(worst(held * costly, min(MAX_EVIDENCE_LINES, costly.sum())))
    question = {
        "peers": f"Do they take longer than their peers, by about that much? Yes: by {cost:.0%} of step time.",
        "past": f"Have steps grown by about that much? Yes: by {cost:.0%} of step time.",
        "pinning": f"Are they pinned to fewer cores than there are of them? Yes: to {quoted[0].pinned_cores}.",
    }[shown_by]
    return Finding(
        verdict=Verdict.CPU_CONTENTION,
        severity=Severity.WARNING,
        remedy=Remedy.INVESTIGATE,
        anchor=known.anchor,
        since=known.since,
        suspects=view.numbers(suspects),
        waiting=view.numbers(~suspects),
        slowdown=round(min(cost, 1.0), 3),
        memory={KEY: known._replace(suspects=view.numbers(suspects))},
        summary=f"{located(table.at(suspects))}: too few cores, which costs {cost:.0%} of step time.",
        evidence=tuple(
            f"Rank {rank.number} was ready to run and had no core for {held[rank.row]:.0%} of the last "
            f"{_LASTING_S:.0f} s.{_cpu_use(rank, view.now)}"
            for rank in quoted
        ),
        path=(
            f"Do ranks wait for a core? Yes: {listed(table.at(costly))}, for up to {held[quoted[0].row]:.0%} of the "
            f"time (from {_QUEUEING:.0%}).",
            question,
        ),
        action=f"On {quoted[0].host or 'their host'}, see what else runs (`top`) and which cores the ranks may use "
        f"(`taskset -cp {quoted[0].pid or 'PID'}`). Give each rank and loader worker a core, and set OMP_NUM_THREADS.",
    )
