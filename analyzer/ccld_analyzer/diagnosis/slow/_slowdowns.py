"""The order of the slow rules. Each is asked only about what no earlier one has explained."""

from typing import NamedTuple

import numpy as np

from ...schema.verdicts import Verdict
from ...state.columns import Column
from ...state.job import Job
from ..finding import Finding
from ._collections import find_collections
from ._contention import find_contention, lately_short_of_cores
from ._drag import KEY, LASTING_S, Drag
from ._faults import describe
from ._gaps import find_long_gaps
from ._lateness import Lateness, find_late_ranks
from ._launches import find_launch_overhead
from ._overruns import find_overruns
from ._own_past import find_slowed_stages
from ._rates import like_links
from ._slow_links import find_slow_links
from ._stages import find_heavy_stage, uneven_ranks
from ._transfers import find_slow_transfers
from ._turns import find_turns
from ._view import MOST_REWEIGHED, Memory, View

# The part of a rank's lateness that a cause must explain to be its cause.
_EXPLAINED = 0.5
# What makes a straggler of a rank that also waits for a core, as a share of step time that that does not explain.
_LEFT_OVER = 0.1
# The share of step time from which lateness is believed beside slow transfers in another communicator.
_LATE_BESIDE_DRAG = 0.15
_STRETCHES_TO_SEE_DRAG = 16


class Symptoms(NamedTuple):
    contention: Finding | None
    stragglers: list[Lateness]
    collecting: list[Lateness]
    loaded: list[Lateness]  # late, but not apart from their stage
    drag: Drag | None


def find_slowdowns(job: Job, now: float, memory: Memory) -> list[Finding]:
    if not job.ranks:
        return []
    view = View(job, now, memory)
    contention, stragglers, collecting, loaded, drag = find_symptoms(view)
    findings = [contention] if contention else []
    if stragglers or drag:
        findings += describe(view, stragglers, drag)
    if findings:
        return findings
    kinds = [find_collections(view, collecting), find_launch_overhead(view)]
    if not view.planned:
        kinds += find_turns(view), uneven_ranks(view, loaded) or find_heavy_stage(view)
    return sorted(filter(None, kinds), key=lambda finding: _precedence(finding, memory))[-1:]


def find_symptoms(view: View) -> Symptoms:
    contention, drag = find_contention(view), _find_drag(view)
    symptoms = Symptoms(contention, [], [], [], drag)
    suspects = contention.suspects if contention else lately_short_of_cores(view)
    short_of_cores = np.isin(view.job.rank_table.number, suspects) if suspects else np.zeros(len(view.job.ranks), bool)
    weighed = {late.rank: late for late in sorted(_find_late(view, short_of_cores), key=_weight)}
    for late in weighed.values():
        if short_of_cores[late.rank.row] or _may_be_distorted(view, late, drag):
            continue
        collecting, queueing = late.excess_delays(view)
        ease = 0.5 if late.key in view.memory else 1.0
        if collecting * ease >= _EXPLAINED * late.cost:
            symptoms.collecting.append(late)
        elif (left := late.cost - (collecting + queueing) * ease) > _EXPLAINED * late.cost or left > _LEFT_OVER:
            (symptoms.stragglers if late.apart else symptoms.loaded).append(late)
    for late in _postponed(view, symptoms.stragglers + symptoms.loaded):
        if late.rank not in weighed and not short_of_cores[late.rank.row]:
            (symptoms.stragglers if late.apart else symptoms.loaded).append(late)
    return symptoms


def _find_drag(view: View) -> Drag | None:
    """Return the slow links or transfers. A new finding that names nobody waits, since link counters may yet."""
    drag = find_slow_links(view) or find_slow_transfers(view)
    if drag is None or drag.culprits or drag.suspects or KEY in view.memory:
        return drag
    early = view.now - drag.since < 2 * LASTING_S and any(True for _ in like_links(view))
    return None if early else drag


def _find_late(view: View, excused: Column) -> list[Lateness]:
    if view.planned:  # no two ranks do the same work
        return find_overruns(view, excused)
    return find_long_gaps(view) + find_late_ranks(view, excused) + find_slowed_stages(view)


def _postponed(view: View, late: list[Lateness]) -> list[Lateness]:
    """They stand while most of those whose turn it was are still late. If dropped wrongly, they are found afresh."""
    still = sum(one.key in view.memory for one in late)
    return view.remembered[MOST_REWEIGHED:] if 2 * still > MOST_REWEIGHED else []


def _may_be_distorted(view: View, late: Lateness, drag: Drag | None) -> bool:
    """Slow transfers that overlap computation cover the time of some ranks, and make the others look late."""
    if late.communicator is None or len(view.fresh_members(late.rank)) < 2:
        return False
    drags: list[Drag] = list(filter(None, (drag, view.memory.get(KEY))))
    # A straggler that was named before they began stands.
    began = late.since + LASTING_S if late.key in view.memory else view.now
    elsewhere = any(set(one.slowed) - {late.communicator} and one.since <= began for one in drags)
    if not late.overlapped:
        return elsewhere and late.communicator.gpu_clock and not late.rank.paces
    # Lateness shows sooner than slow transfers do.
    early = late.excess.stretches < _STRETCHES_TO_SEE_DRAG and late.key not in view.memory
    return (elsewhere or early) and late.cost < _LATE_BESIDE_DRAG


def _weight(late: Lateness) -> tuple[bool, bool, float]:
    return late.apart, late.certain, late.cost


def _precedence(finding: Finding, memory: Memory) -> float:
    """Collections make work uneven, so they need explain only half. What is open gives way only to a far larger."""
    is_open = not finding.memory.keys().isdisjoint(memory)
    return (finding.slowdown or 0) / (_EXPLAINED if finding.verdict is Verdict.GC else 1) * (1.5 if is_open else 1)
