"""The verdict on late ranks and slow transfers: who, what it costs and what to do."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...schema.verdicts import Remedy, Severity, Verdict, VerdictClass
from ...state.columns import Column
from ...state.ranks import Communicator, Rank
from ..finding import Finding, hosts_of, numbers
from ..wording import MAX_EVIDENCE_LINES, listed, located, stack_command
from . import _tree
from ._drag import KEY, Drag
from ._lateness import Lateness, Overrun
from ._rates import TCP
from ._throttling import find_throttling
from ._view import View, rows_of, seconds_an_operation

_THEN_DRAIN = " If the rate stays low, drain it."


class _Wording(NamedTuple):
    symptom: str  # ends a sentence that begins "Rank 2 is"
    evidence: list[str]
    questions: list[str]
    doubt: str  # the question whose answer makes culprits or suspects


def describe(view: View, late: list[Lateness], drag: Drag | None) -> list[Finding]:
    """The tree's class decides which evidence counts. Ranks are named by that evidence alone."""
    late = sorted([one for one in late if one.certain] or late, key=lambda one: -one.cost)
    values = _tree.features(late[0] if late else None, drag)
    kind, path = _tree.classify(values)
    path[-1] += f" So it is {kind}, with P = {values.p:.2f}."
    drag = drag and _exposed(view, drag, late[0].cost if late and kind == VerdictClass.MIXED_SLOW else 0)
    if late and drag and kind == VerdictClass.MIXED_SLOW:
        found = [_both(_stragglers(view, late), _slow_transfers(view, drag))]
    elif late and (kind != VerdictClass.COMMUNICATION_SLOW or not drag):
        found = _by_cause(view, late)
    else:
        found = [_slow_transfers(view, drag)] if drag else []
    return [replace(finding, path=(*finding.path, *path)) for finding in found]


def _exposed(view: View, drag: Drag, late: float) -> Drag:
    """Computation may hide a slow transfer, so it costs at most what steps have grown by, less `late`."""
    known: Drag | None = view.memory.get(KEY)
    if drag.communicator is None:
        return drag
    before_s = known.before_s if known else seconds_an_operation(drag.communicator, -math.inf, drag.since - 1)
    now_s = seconds_an_operation(drag.communicator, drag.since + 1)
    grown = 1 - before_s / now_s - late if before_s and now_s else drag.cost
    return replace(drag, before_s=before_s, cost=min(drag.cost, max(grown, drag.cost / 10)))


def _by_cause(view: View, late: list[Lateness]) -> list[Finding]:
    held = find_throttling(view.job, {one.rank: one.cost for one in late})
    others = [one for one in late if one.rank not in held]
    findings = [_stragglers(view, others)] if others else []
    if held:
        finding = _stragglers(view, [one for one in late if one.rank in held])
        texts = [one.text for one in held.values()][:MAX_EVIDENCE_LINES]
        faulty = bool(finding.culprits) and all(one.faulty for one in held.values())
        findings.append(
            replace(
                finding,
                verdict=Verdict.THROTTLED,
                remedy=Remedy.DRAIN_HOST if faulty else Remedy.INVESTIGATE,
                seen_by_agents=hosts_of(held),
                summary=f"{finding.summary} {texts[0]}",
                evidence=(*texts[1:], *finding.evidence),
                path=(*finding.path, "Is its GPU held below the others' clocks? Yes."),
                action=f"Check the cooling and power of {_hosts(held)} (`nvidia-smi -q -d PERFORMANCE`), and drain it."
                if faulty
                else f"Compare the power limit and clock settings (`nvidia-smi -q`) of {_hosts(held)} and others.",
            )
        )
    return findings


def _stragglers(view: View, late: list[Lateness]) -> Finding:
    worst, first, certain = late[0], min(late, key=lambda one: one.since), late[0].certain
    ranks = [one.rank for one in late]
    communicators = {one.communicator for one in late if one.communicator}
    waiting = _members(view, communicators) | bool(worst.plan)
    waiting[rows_of(peer for one in late for peer in one.peers)] = True
    waiting[rows_of(ranks)] = False
    label = worst.communicator.label if worst.communicator else None
    wording = _against_plan(worst, worst.plan, ranks) if worst.plan else _against_peers(worst, label, ranks)
    evidence = list(wording.evidence)
    if worst.overlapped:
        evidence.append("Its peers compute on while some operations wait, so the cost is only what can be shown.")
    collecting, queueing = worst.excess_delays(view)
    evidence.append(
        f"Garbage collections explain {collecting:.0%} of step time, and waiting for a core {queueing:.0%}."
    )
    chores = "the logging and saving that only rank 0 does, " * (worst.rank.number == 0)
    clocks = ", its GPU's clocks" * any(member.communicator.gpu_clock for member in worst.rank.members.values())
    passes_only = worst.plan and not worst.plan.opening
    causes = f"what its loop does in a pass{clocks}" if passes_only else f"{chores}its input pipeline{clocks}"
    return Finding(
        verdict=Verdict.STRAGGLER,
        severity=Severity.WARNING,
        remedy=Remedy.INVESTIGATE,
        anchor=first.anchor,
        since=first.since,
        culprits=numbers(ranks) if certain else (),
        suspects=() if certain else numbers(ranks),
        waiting=view.numbers(waiting),
        communicator=label,
        slowdown=round(worst.cost, 3),
        memory={one.key: one for one in late},
        summary=f"{located(ranks)} {'is' if len(ranks) == 1 else 'are'} {wording.symptom}, "
        f"which costs {worst.cost:.0%} of step time.",
        evidence=tuple(evidence),
        path=(
            *wording.questions,
            f"Is that lasting, and beyond chance among {len(view.job.ranks)} ranks? "
            f"Yes: for {worst.span_s:.0f} s, and by {worst.excess.errors:.0f} standard errors "
            f"(from {worst.excess.needed:.0f}).",
            wording.doubt,
        ),
        action=f"See where its time goes: {stack_command([worst.rank], 'top')}. Check {causes} "
        "and what else runs on the host.",
    )


def _against_peers(late: Lateness, label: str | None, ranks: list[Rank]) -> _Wording:
    own_s, usual_s = (share * late.span_s for share in late.idle)
    where = "in the longest gap of each step" if late.by_gap else "outside communication"
    usual = f"and its peers {usual_s:.1f} s" if label else f"where at its old pace it would have spent {usual_s:.1f} s"
    doubt = "Perhaps: it also runs operations whose time ccld cannot see"
    return _Wording(
        f"slower than {f'the other ranks of {label}' if label else 'before'}",
        [f"In the last {late.span_s:.0f} s, rank {late.rank.number} spent {own_s:.1f} s {where}, {usual}."],
        [
            f"Does a rank compute for longer than {'its peers' if label else 'before'}, and wait less? "
            f"Yes: {listed(ranks)}, by {late.excess.share:.1%} of the time."
        ],
        f"Was it kept waiting in another communicator? {'No' if late.certain else doubt}.",
    )


def _against_plan(late: Lateness, plan: Overrun, ranks: list[Rank]) -> _Wording:
    own_s, expected_s = (share * late.span_s for share in late.idle)
    lately = f"In the last {plan.steps} steps, rank {late.rank.number}"
    computed = f"computed for {own_s:.1f} s, where its plans come to {expected_s:.1f} s at its peers' pace."
    if plan.opening:
        each = f"{plan.opening_s / plan.steps * 1000:,.0f} ms"
        symptom, question = (
            "late for each step",
            f"Does a rank take longer than its peers between steps? Yes: {listed(ranks)}, by {each}.",
        )
        evidence = [
            f"{lately} took {each} longer than its peers from one step's end to the next one's start.",
            f"It {computed}",
        ]
    else:
        slower = f"{own_s / expected_s - 1:.0%}"
        symptom = f"{slower} slower than the other ranks for the work planned"
        question = f"Does a rank overrun its plans by more than its peers do? Yes: {listed(ranks)}, by {slower}."
        evidence = [
            f"{lately} {computed}",
            f"All ranks together take {plan.factor:.2f} times as long as planned, which is the cost model's error.",
        ]
    return _Wording(
        symptom,
        evidence,
        ["Does a trainer plan each rank's work? Yes, so uneven work is no fault.", question],
        f"Does it stand out from the other ranks? {'Yes' if late.certain else 'No: half are as slow'}.",
    )


def _slow_transfers(view: View, drag: Drag) -> Finding:
    named, label = drag.culprits | drag.suspects, drag.communicator.label if drag.communicator else None
    under = f"under {label or 'the job'}"
    if drag.culprits:
        subject = f"The link of {located(drag.culprits).replace('R', 'r', 1)}"
        action = f"Check the NIC, cable and switch port of {_hosts(drag.culprits)}.{_THEN_DRAIN}"
    elif named and drag.measured:
        subject = f"A link between {listed(named)}"
        action = f"Test the path between the suspects, on {_hosts(named)}, and each one's path to a third host."
    else:
        subject = f"The network {f'between {listed(named)}' if named else under}"
        action = "Drain nothing. Look for congestion or errors on the switches, and for other jobs' traffic."
    if named and not drag.measured:
        action = f"On {_hosts(named)}, check `nvidia-smi nvlink --status`, `nvidia-smi topo -m` and the NICs."
    waiting = _members(view, drag.slowed[:1])
    waiting[rows_of(named)] = False
    return Finding(
        verdict=Verdict.SLOW_LINK if drag.culprits or (named and drag.measured) else Verdict.SLOW_TRANSFERS,
        severity=Severity.WARNING,
        remedy=Remedy.DRAIN_HOST if drag.measured and drag.culprits else Remedy.INVESTIGATE,
        seen_by_agents=hosts_of(drag.culprits if drag.medium == TCP else ()),
        anchor=drag.anchor,
        since=drag.since,
        culprits=numbers(drag.culprits),
        suspects=numbers(drag.suspects),
        waiting=view.numbers(waiting),
        communicator=label,
        slowdown=round(drag.cost, 3),
        nics=drag.nics,
        memory={KEY: drag},
        summary=f"{subject} {drag.symptom}, which costs {'up to ' * (not drag.before_s)}{drag.cost:.0%} of step time.",
        evidence=drag.evidence,
        path=drag.path,
        action=action,
    )


def _both(late: Finding, link: Finding) -> Finding:
    culprits = {*late.culprits, *link.culprits}
    # Where a late rank is one of the link's suspects, one fault explains both.
    suspects = {*late.suspects, *(link.suspects if culprits.isdisjoint(link.suspects) else ())} - culprits
    first = min(late, link, key=lambda finding: finding.since)
    memory: dict[Hashable, Any] = {**late.memory, **link.memory}
    return replace(
        late,
        verdict=Verdict.MIXED_STRAGGLER,
        anchor=first.anchor,
        since=first.since,
        culprits=tuple(sorted(culprits)),
        suspects=tuple(sorted(suspects)),
        waiting=tuple(sorted({*late.waiting, *link.waiting} - culprits - suspects)),
        slowdown=round(min((late.slowdown or 0) + (link.slowdown or 0), 0.99), 3),
        nics=link.nics,
        memory=memory,
        summary=f"{late.summary} {link.summary}",
        evidence=(late.evidence[0], *link.evidence, *late.evidence[1:]),
        path=(*late.path, *link.path),
        action=f"{link.action.removesuffix(_THEN_DRAIN)} Also, {late.action[0].lower()}{late.action[1:]}",
    )


def _members(view: View, communicators: Iterable[Communicator]) -> Column:
    """A mask of their ranks."""
    ranks = np.zeros(len(view.job.ranks), bool)
    for communicator in communicators:
        ranks[view.ranks_in(communicator)] = True
    return ranks


def _hosts(ranks: Iterable[Rank]) -> str:
    return ", ".join(sorted({rank.host or "its host" for rank in ranks})[:MAX_EVIDENCE_LINES])
