"""The order of the slow rules. Each is asked only about what no earlier one has explained."""

from typing import NamedTuple

from ...state._job import Job
from .._finding import Finding
from ._contention import find_contention
from ._drag import Drag
from ._faults import describe
from ._gaps import find_long_gaps
from ._lateness import LEAST_SLOWER, Lateness, find_late_ranks
from ._own_past import find_slowed_stages
from ._slow_links import find_slow_links
from ._stages import find_heavy_stage, uneven_ranks
from ._transfers import find_slow_transfers
from ._turns import find_turns
from ._view import Memory, View

# The part of a rank's lateness that a cause must explain to be its cause.
_EXPLAINED = 0.5


class Symptoms(NamedTuple):
    contention: Finding | None
    stragglers: list[Lateness]
    collecting: list[Lateness]
    loaded: list[Lateness]  # late, but not apart from their stage
    drag: Drag | None


def find_slowdowns(job: Job, now: float, memory: Memory) -> list[Finding]:
    view = View(job, now, memory)
    contention, stragglers, collecting, loaded, drag = find_symptoms(view)
    findings = [contention] if contention else []
    if stragglers or drag:
        findings += describe(view, stragglers, drag)
    if findings:
        return findings
    uneven = filter(None, (find_turns(view, collecting), uneven_ranks(view, loaded) or find_heavy_stage(view)))
    # One is enough for work that is uneven in two ways. The other takes its place only if it clearly costs more.
    ranked = sorted(uneven, key=lambda one: (one.slowdown or 0) * (1.5 if one.memory.keys() & memory.keys() else 1))
    return ranked[-1:]


def find_symptoms(view: View) -> Symptoms:
    contention = find_contention(view)
    symptoms = Symptoms(contention, [], [], [], find_slow_links(view) or find_slow_transfers(view))
    found = sorted(find_long_gaps(view) + find_late_ranks(view) + find_slowed_stages(view), key=_weight)
    for late in {late.rank: late for late in found}.values():
        collecting, queueing = late.excess_delays()
        ease = 0.5 if late.key in view.memory else 1.0
        if contention and late.rank.number in contention.suspects:
            continue
        if collecting * ease >= _EXPLAINED * late.cost and late.communicator:
            symptoms.collecting.append(late)
        elif (collecting + queueing) * ease < min(_EXPLAINED * late.cost, late.cost - LEAST_SLOWER / 2):
            (symptoms.stragglers if late.apart else symptoms.loaded).append(late)
    return symptoms


def _weight(late: Lateness) -> tuple[bool, bool, float]:
    return late.apart, late.certain, late.cost
