"""The rule for a host whose ranks share too few cores: they are ready to run, but the kernel has no free core."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ccld_proto.tables import CPU

from ...schema.verdicts import Verdict
from ...state.columns import Column, marked
from ...state.ranks import Rank
from ...state.vitals import Usage
from ..finding import Finding
from ..wording import MAX_EVIDENCE_LINES, counted, have, listed, located
from .measures.overlap import overlapping
from .measures.statistics import Shares, lower_median, median, onset, sample, worst
from .measures.time_shares import idle_shares
from .measures.view import Start, View, columns, usual_step
from .slowdown import fault, which_costs
from .slower_than_planned import overrun_shares

KEY = "contention"
_LASTING_S = 8.0
# The minimum shares of time that a rank waits for a core, and that the job loses. Less is common on busy hosts.
_QUEUEING, _MIN_COST = 0.12, 0.08
# If all ranks wait, both shares must reach this, and the job must have been faster or be pinned to too few cores.
_QUEUEING_ALL = 0.35
# Against the job's past alone it must last this long, because another job's start-up briefly takes all cores.
_LASTING_ALL_S = 45.0
# Waiting for a core must explain this part of a rank's lateness. A rank with more work also waits more.
_EXPLAINED = 0.7
_PAST_S = 5.0
_PEERS_SAMPLED, _MAX_STAGES = 16, 32
_AT, _RUN_QUEUE_S = Usage._fields.index("at"), Usage._fields.index("run_queue_s")


class _Known(NamedTuple):
    start: Start
    before: tuple[float, float] | None  # the earlier step time and share of queueing, if all ranks now wait
    suspects: tuple[int, ...] = ()


def find_contention(view: View) -> Finding | None:
    known: _Known | None = view.memory.get(KEY)
    relax = view.relax(KEY)
    waits = _queueing(view, _QUEUEING * relax)  # by rank, like `costs`; 0 for ranks that wait little
    if not waits.any():
        return None
    first, longest = view.job.rank_table.views[waits.argmax()], float(waits.max())
    moments, shares = _series(first)
    since = known.start.since if known else float(moments[-1 - onset(shares, longest)])
    costs, before, shown_by = _costs_against_peers(view, waits, relax), None, "peers"
    if not costs.any() and 2 * np.count_nonzero(waits) > len(waits):
        costs, shown_by = _pinned_together(view, waits, relax), "pinning"
        if not costs.any() and view.now - since >= _LASTING_ALL_S:
            before, shown_by = known.before if known else _before(first, since), "past"
            step = usual_step([first], view.now - _LASTING_S)
            cost = min(1 - before[0] / step.clock_s, longest - before[1]) if before and step else 0
            costs = (waits > 0) * (cost if cost >= _QUEUEING_ALL * relax else 0.0)
    if not costs.any():
        return None
    start = known.start if known else Start(since, f"cores:{first.number}:{first.operations}")
    return _finding(view, waits, costs, _Known(start, before), shown_by)


def recently_short_of_cores(view: View) -> tuple[int, ...]:
    """Return the open finding's suspects. After a pause, their lateness shows for longer than its cause does."""
    known: _Known | None = view.memory.get(KEY)
    return known.suspects if known else ()


def _queueing(view: View, minimum: float) -> Shares:
    """Return each rank's share of time waiting for a core, or 0 unless it reached `minimum` in both recent halves."""
    table, usage, waits = view.job.rank_table, view.job.rank_table.usage, np.zeros(len(view.job.ranks))
    ranks = (usage.count >= 3).nonzero()[0]
    ranks = ranks[usage.back(ranks, 0, _RUN_QUEUE_S) - usage.back(ranks, 8, _RUN_QUEUE_S) >= minimum * _LASTING_S / 4]
    if len(ranks):
        known_s = usage.back(ranks, 0, _AT) - usage.back(ranks, usage.depth, _AT)
        ranks = ranks[(known_s >= _LASTING_S) & ~(table.silent(view.now) | table.dead)[ranks]]
        whole, late = view.delays(ranks, _LASTING_S + 0.5)[1], view.delays(ranks, _LASTING_S / 2 + 0.5)[1]
        waits[ranks] = whole * ((late >= minimum) & (2 * whole - late >= minimum))
    return waits


def _costs_against_peers(view: View, waits: Shares, relax: float) -> Shares:
    """Return each rank's cost, if it is later than its least queued peers by about its extra wait for a core."""
    costs, lateness = np.zeros(len(waits)), overrun_shares if view.planned else idle_shares
    for stage in _worst_stages(view, waits):
        queueing = view.delays(stage, _LASTING_S + 0.5)[1]
        unqueued = sample((queueing <= queueing.max() / 2.5).nonzero()[0], _PEERS_SAMPLED)
        if not len(unqueued):
            continue
        ranks = stage[waits[stage] > 0]
        usual, idle = np.split(lateness(view, np.append(stage[unqueued], ranks), _LASTING_S), [len(unqueued)])
        if not (timed := ~np.isnan(usual)).any():
            continue
        late = idle - median(usual[timed]) - view.delays(ranks, _LASTING_S)[0]
        queued = waits[ranks] - median(queueing[unqueued[timed]])
        late = np.where(overlapping(view, ranks), np.minimum(late, queued), late)
        explained = np.where(view.known_late[ranks], _EXPLAINED**0.5, _EXPLAINED * relax)
        costly = (np.minimum(late, queued) >= _MIN_COST * relax) & (queued >= explained * late)
        costs[ranks[costly]] = late[costly]
    return costs


def _worst_stages(view: View, waits: Shares) -> Iterator[Column]:
    for stages in (stages for stages in view.stages if stages.shape[1] > 1):
        longest = waits[stages].max(axis=1)
        yield from (stages[place] for place in worst(longest, _MAX_STAGES) if longest[place])


def _pinned_together(view: View, waits: Shares, relax: float) -> Shares:
    """Return the waits of the ranks that are pinned to fewer cores than their host has waiting ranks."""
    table = view.job.rank_table
    pinned = (table.pinned_cores > 0) & (table.pinned_cores < np.bincount(table.host, waits > 0)[table.host])
    return np.asarray(waits * (pinned & (waits >= _QUEUEING_ALL * relax)))


def _series(rank: Rank) -> tuple[Column, Shares]:
    """Return the times of a rank's readings, and its share of time waiting for a core between each two."""
    usage = columns(Usage, rank.usage.array())
    return usage.at, np.diff(usage.run_queue_s) / np.diff(usage.at)


def _before(rank: Rank, since: float) -> tuple[float, float] | None:
    moments, shares = _series(rank)
    earlier, step = shares[moments[1:] <= since], usual_step([rank], -math.inf, since)
    if step is None or since - rank.paces[0].at < _PAST_S or not len(earlier):
        return None
    return step.clock_s, lower_median(earlier)


def _cpu_use(rank: Rank, now: float) -> str:
    """Return a sentence on the rank's own CPU use, which shows whether it or another process fills its cores."""
    if (cpu := rank.latest(CPU)) is None or now - cpu["received_at"] > _LASTING_S:
        return ""
    used, threads = cpu["used_millicores"] / 1000, counted(int(cpu["threads"]), "thread")
    return f" It uses {used:.1f} cores with {threads}, and may run on {counted(int(cpu['allowed_cores']), 'core')}."


def _finding(view: View, waits: Shares, costs: Shares, known: _Known, shown_by: str) -> Finding:
    table, costly, cost = view.job.rank_table, costs > 0, float(costs.max())
    # The cause is the host, so all its ranks are suspects. In a job on one host, only the costly ranks are.
    hosts = marked(table.host[costly], table.host.max() + 1)
    suspects = hosts[table.host] if table.host.min() < table.host.max() else costly
    quoted = table.at(worst(waits * costly, min(MAX_EVIDENCE_LINES, costly.sum())))
    question = {
        "peers": f"Are they slower than their peers by about that much? Yes: by {cost:.0%} of step time.",
        "past": f"Has step time grown by about that much? Yes: by {cost:.0%}.",
        "pinning": f"Are they pinned to fewer cores than ranks? Yes: to {counted(quoted[0].pinned_cores, 'core')}.",
    }[shown_by]
    return fault(
        Verdict.CPU_CONTENTION,
        known.start,
        min(cost, 1.0),
        suspects=view.numbers(suspects),
        waiting=view.numbers(~suspects),
        memory={KEY: known._replace(suspects=view.numbers(suspects))},
        summary=f"{located(named := table.at(suspects))} {have(named)} too few CPU cores, {which_costs(cost)}.",
        evidence=tuple(
            f"Rank {rank.number} was ready to run but had no core for {min(waits[rank.row], 1):.0%} of the last "
            f"{_LASTING_S:.0f} s.{_cpu_use(rank, view.now)}"
            for rank in quoted
        ),
        path=(
            f"Do ranks wait for a core? Yes: {listed(table.at(costly))}, for up to {waits[quoted[0].row]:.0%} of the "
            f"time (threshold: {_QUEUEING:.0%}).",
            question,
        ),
        action=f"On {quoted[0].host or 'their host'}, see what else runs (`top`) and which cores the ranks may use "
        f"(`taskset -cp {quoted[0].pid or 'PID'}`). Give each rank and loader worker a core, and set OMP_NUM_THREADS.",
    )
