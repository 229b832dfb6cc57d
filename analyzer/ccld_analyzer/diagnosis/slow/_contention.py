"""A host whose ranks share too few cores: they are ready to run, and the kernel has no core for them."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...state._job import Rank
from ...state._vitals import Usage, difference
from .._case import LINES_OF_EVIDENCE
from .._finding import Finding, listed, located, numbers
from ._overlap import overlaps
from ._statistics import lower_median, onset
from ._view import View, delays, usual_step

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
_PEERS_CONSULTED = 16


class _Known(NamedTuple):
    since: float
    anchor: str
    before: tuple[float, float] | None  # a step's seconds and the share of queueing, where all ranks are held
    suspects: tuple[int, ...] = ()


def find_contention(view: View) -> Finding | None:
    known: _Known | None = view.memory.get(KEY)
    ease = 0.5 if known else 1.0
    held = {rank: share for rank in view.job.ranks.values() if (share := _queueing(rank, view.now, _QUEUEING * ease))}
    if not held:
        return None
    first = max(held, key=held.__getitem__)
    since = known.since if known else _onset(first, held[first])
    costs, before, shown_by = _beside_peers(view, held, ease), None, "peers"
    if not costs and 2 * len(held) > len(view.job.ranks):
        costs, shown_by = _pinned_together(held, ease), "pinning"
        if not costs and view.now - since >= _LASTING_ALL_S:
            before, shown_by = known.before if known else _before(first, since), "past"
            step = usual_step(first, view.now - _LASTING_S)
            cost = min(1 - before[0] / step.clock_s, held[first] - before[1]) if before and step else 0
            costs = dict.fromkeys(held, cost) if cost >= _QUEUEING_ALL * ease else {}
    if not costs:
        return None
    anchor = known.anchor if known else f"cores:{first.number}:{first.operations}"
    return _finding(view, held, costs, _Known(since, anchor, before), shown_by)


def lately_short_of_cores(view: View) -> tuple[int, ...]:
    """A pause hides contention at once, and the lateness that it caused only later."""
    known: _Known | None = view.memory.get(KEY)
    return known.suspects if known else ()


def _queueing(rank: Rank, now: float, least: float) -> float:
    """Its share of time in the run queue, if that was at least so much in both halves of the last seconds."""
    usage = rank.vitals.usage
    if len(usage) < 3 or rank.silent(now) or rank.dead:
        return 0.0
    if usage[-1].run_queue_s - usage[-min(len(usage), 9)].run_queue_s < least * _LASTING_S / 4:
        return 0.0
    if usage[-1].at - usage[0].at < _LASTING_S:
        return 0.0
    whole, late = delays(rank, _LASTING_S + 0.5)[1], delays(rank, _LASTING_S / 2 + 0.5)[1]
    return whole if late >= least and 2 * whole - late >= least else 0.0


def _beside_peers(view: View, held: dict[Rank, float], ease: float) -> dict[Rank, float]:
    """What each costs that computes for longer than the ranks of its stage that queue least, and by about that."""
    costs = {}
    for stage in {id(stage): stage for stage in map(view.stage_of.__getitem__, held)}.values():
        queueing = {rank: delays(rank, _LASTING_S + 0.5)[1] for rank in stage}
        divide = max(queueing.values()) / 2.5
        spared = [rank for rank in stage if queueing[rank] <= divide][:_PEERS_CONSULTED]
        usual = view.idle_shares(spared, _LASTING_S)
        if not usual:
            continue
        usual_idle, usual_queueing = np.median([(share, queueing[rank]) for rank, share in usual.items()], axis=0)
        for rank, idle in view.idle_shares((rank for rank in stage if rank in held), _LASTING_S).items():
            late = float(idle - usual_idle) - delays(rank, _LASTING_S)[0]
            queued = float(held[rank] - usual_queueing)
            late = min(late, queued) if overlaps(rank) else late
            explained = _EXPLAINED**0.5 if ("late", rank.number) in view.memory else _EXPLAINED * ease
            if min(late, queued) >= _LEAST_COST * ease and queued >= explained * late:
                costs[rank] = late
    return costs


def _pinned_together(held: dict[Rank, float], ease: float) -> dict[Rank, float]:
    """Those that may use fewer cores than there are of them on their host, which has more."""
    on_host = Counter(rank.host for rank in held)
    pinned = (rank for rank in held if 0 < rank.vitals.pinned_cores < on_host[rank.host])
    return {rank: held[rank] for rank in pinned if held[rank] >= _QUEUEING_ALL * ease}


def _series(rank: Rank) -> tuple[list[Usage], list[float]]:
    usage = list(rank.vitals.usage)
    return usage, [grown.run_queue_s / grown.at for grown in map(difference, usage, usage[1:])]


def _onset(rank: Rank, level: float) -> float:
    usage, shares = _series(rank)
    return usage[-1 - onset(np.array(shares), level)].at


def _before(rank: Rank, since: float) -> tuple[float, float] | None:
    usage, shares = _series(rank)
    earlier = [share for reading, share in zip(usage[1:], shares, strict=True) if reading.at <= since]
    step = usual_step(rank, -math.inf, since)
    if step is None or since - rank.vitals.paces[0].at < _PAST_S or not earlier:
        return None
    return step.clock_s, lower_median(np.array(earlier))


def _hosts(ranks: Iterable[Rank]) -> set[str | None]:
    return {rank.host for rank in ranks}


def _finding(view: View, held: dict[Rank, float], costs: dict[Rank, float], known: _Known, shown_by: str) -> Finding:
    everyone, hosts, cost = view.job.ranks.values(), _hosts(costs), max(costs.values())
    # The cause is the host's. Where the job has only that one, its ranks that wait for cores say more.
    suspects = [rank for rank in everyone if rank.host in hosts] if len(_hosts(everyone)) > 1 else list(costs)
    worst = sorted(costs, key=lambda rank: -held[rank])[:LINES_OF_EVIDENCE]
    question = {
        "peers": f"Do they take longer than their peers, by about that much? Yes: by {cost:.0%} of step time.",
        "past": f"Have steps grown by about that much? Yes: by {cost:.0%} of step time.",
        "pinning": f"Are they pinned to fewer cores than there are of them? Yes: to {worst[0].vitals.pinned_cores}.",
    }[shown_by]
    return Finding(
        kind="computation_slow",
        cause="cpu_contention",
        severity="warning",
        remedy="investigate",
        anchor=known.anchor,
        since=known.since,
        suspects=numbers(suspects),
        waiting=numbers(set(everyone) - set(suspects)),
        slowdown=round(min(cost, 1.0), 3),
        memory={KEY: known._replace(suspects=numbers(suspects))},
        summary=f"{located(suspects)}: too few cores, which costs {cost:.0%} of step time.",
        evidence=tuple(
            f"Rank {rank.number} was ready to run and had no core for {held[rank]:.0%} of the last {_LASTING_S:.0f} s."
            for rank in worst
        ),
        path=(
            f"Do ranks wait for a core? Yes: {listed(costs)}, for up to {held[worst[0]]:.0%} of the time "
            f"(from {_QUEUEING:.0%}).",
            question,
        ),
        action=f"On {worst[0].host or 'their host'}, see what else runs (`top`) and which cores the ranks may use "
        f"(`taskset -cp {worst[0].pid or 'PID'}`). Give each rank and loader worker a core, and set OMP_NUM_THREADS.",
    )
