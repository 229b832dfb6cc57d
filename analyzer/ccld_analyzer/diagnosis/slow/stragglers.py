"""Describes stragglers, whichever rule found them."""

from typing import NamedTuple

import numpy as np

from ...schema.verdicts import Verdict
from ...state.ranks import Rank
from ..finding import Finding, numbers
from ..wording import listed, located, stack_command
from .measures.lateness import Lateness, Overrun
from .measures.view import View, rows_of
from .phases import is_stepless
from .slowdown import fault, which_costs

_STEPLESS = (
    "The job steps no PyTorch optimizer, so ccld takes its repeating collectives for steps. If a real step lasts "
    "longer than {:.0f} s, this may be only a heavier part of it."
)


class _Wording(NamedTuple):
    symptom: str  # ends a sentence that begins "Rank 2 is"
    evidence: list[str]
    questions: list[str]
    last_question: str  # its answer decides between culprits and suspects


def straggler_finding(view: View, late: list[Lateness]) -> Finding:
    """Return one finding for these late ranks, which are sorted costliest first."""
    worst, ranks = late[0], [one.rank for one in late]
    waiting = np.full(len(view.job.ranks), bool(worst.plan))
    for communicator in {one.communicator for one in late if one.communicator}:
        waiting[view.ranks_in(communicator)] = True
    waiting[rows_of(peer for one in late for peer in one.peers)] = True
    waiting[rows_of(ranks)] = False
    label = worst.communicator.label if worst.communicator else None
    wording = _against_plan(worst, worst.plan, ranks) if worst.plan else _against_peers(worst, label, ranks)
    collecting, queueing = worst.extra_delays(view)
    chores = "the logging and saving that only rank 0 does, " * (worst.rank.number == 0)
    clocks = ", its GPU's clocks" * any(member.communicator.gpu_clock for member in worst.rank.members.values())
    in_passes = worst.plan and not worst.plan.in_setup
    causes = "its forward and backward passes" if in_passes else f"{chores}its input pipeline"
    return fault(
        Verdict.STRAGGLER,
        min(((one.grounds and one.grounds.start) or one.start for one in late), key=lambda start: start.since),
        worst.cost,
        culprits=numbers(ranks) if worst.certain else (),
        suspects=() if worst.certain else numbers(ranks),
        waiting=view.numbers(waiting),
        communicator=label,
        memory={one.key: one for one in late},
        summary=f"{located(ranks)} {'is' if len(ranks) == 1 else 'are'} {wording.symptom}, {which_costs(worst.cost)}.",
        evidence=(
            *wording.evidence,
            *["Its peers compute during some of their waits, so only the proven cost is counted."] * worst.overlapped,
            *[_STEPLESS.format(worst.excess.span_s)] * is_stepless(worst),
            f"Compared with its peers, it loses {collecting:.0%} of step time to garbage collection, and "
            f"{queueing:.0%} to waiting for a CPU core.",
        ),
        path=(
            *wording.questions,
            f"Has this lasted, and is it too large to be chance among {len(view.job.ranks)} ranks? Yes: it has lasted "
            f"{worst.excess.span_s:.0f} s, and is {worst.excess.errors:.0f} standard errors "
            f"(threshold: {worst.excess.needed:.0f}).",
            *([f"Is it a fault, and not only a difference? Yes: {worst.grounds.answer}."] if worst.grounds else []),
            wording.last_question,
        ),
        action=f"To see where {listed([worst.rank])} spends its time, run {stack_command([worst.rank], 'top')}. "
        f"Check {causes}{clocks} and what else runs on the host.",
    )


def _against_peers(late: Lateness, label: str | None, ranks: list[Rank]) -> _Wording:
    own_s, usual_s = (share * late.excess.span_s for share in late.idle)
    where = "in its steps' longest gaps between operations" if late.by_gap else "outside communication"
    usual = f"{'Its peers' if label else 'At its earlier speed, it would have'} spent {usual_s:.1f} s"
    others = f"the other ranks of {label}" if label else "before"
    doubt = "Perhaps: it also runs operations that ccld cannot time"
    return _Wording(
        f"late in some steps of {label}" if late.recurs else f"slower than {others}",
        [f"In the last {late.excess.span_s:.0f} s, {listed([late.rank])} spent {own_s:.1f} s {where}. {usual}."],
        [
            f"Does a rank compute longer and wait less than {'its peers' if label else 'before'}? "
            f"Yes: {listed(ranks)}, by {late.excess.share:.1%} of the time."
        ],
        f"Is it late because it waited in another communicator? {'No' if late.certain else doubt}.",
    )


def _against_plan(late: Lateness, plan: Overrun, ranks: list[Rank]) -> _Wording:
    own_s, expected_s = (share * late.excess.span_s for share in late.idle)
    recently = f"In the last {plan.steps} steps, {listed([late.rank])}"
    computed = f"computed for {own_s:.1f} s. At its peers' speed, its planned work takes {expected_s:.1f} s."
    if plan.in_setup:
        extra = f"{plan.setup_s / plan.steps * 1000:,.0f} ms"
        symptom, question = "late for each step", "Does a rank take longer than its peers between steps?"
        evidence = [f"{recently} took {extra} longer than its peers between one step and the next.", f"It {computed}"]
    else:
        extra = f"{own_s / expected_s - 1:.0%}"
        symptom = f"{extra} slower than the other ranks for the work planned"
        question = "Does a rank exceed its planned time by more than its peers do?"
        error = f"All ranks together take {plan.factor:.2f} times as long as planned, which is the cost model's error."
        evidence = [f"{recently} {computed}", error]
    planned = "Does a trainer plan each rank's work? Yes, so uneven work is not a fault."
    outlier = f"Does it stand out from the other ranks? {'Yes' if late.certain else 'No: half of them are as slow'}."
    return _Wording(symptom, evidence, [planned, f"{question} Yes: {listed(ranks)}, by {extra}."], outlier)
