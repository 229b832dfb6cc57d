"""The rule for replicas that skip an optimizer step or a batch by themselves. Their calls match, so the job goes on."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from ccld_proto.tables import DROPPED_PASS, EMPTY_STEP, EXTRA_STEP, LONE_STEP, SKIPPED_STEP

from ...schema.verdicts import Remedy, Severity, Verdict, VerdictClass
from ...state.job import Job
from ...state.ranks import Rank
from ..finding import MAX_SIMILAR, Finding, numbers, with_total
from ..wording import listed, located
from .slips import SKIPPED_BATCHES, Slip, unshared_slips

# One bug can make every group of replicas slip. More than this say nothing new, and take time.
_MAX_SLIPS = 256


class _Wording(NamedTuple):
    did: str  # what the ranks that slipped did
    peers_did: str
    drifts: bool  # the replicas' weights differ from then on


_WORDINGS = {
    SKIPPED_STEP: _Wording("skipped optimizer step {}", "made it", True),
    EXTRA_STEP: _Wording("made an extra optimizer step (step {})", "did not", True),
    LONE_STEP: _Wording("skipped a backward pass and still made optimizer step {}", "reduced gradients first", True),
    EMPTY_STEP: _Wording("skipped the backward pass of step {}", "ran it", False),
    DROPPED_PASS: _Wording("ran a forward pass and skipped its backward pass, at step {}", "ran both", False),
}
_STEP_ACTION = (
    "Stop the job, and resume from a checkpoint saved before step {step}: it will not hang, but it trains different "
    "weights. Look for a condition around `optimizer.step()` that can differ on {ranks}, such as a check for NaN or of "
    "the gradient's norm, and all-reduce that decision. Other hardware will not help."
)
_BATCH_ACTION = (
    "Look for a `continue` or a swallowed exception before `backward()` on {ranks}, such as a guard against NaN. Skip "
    "a batch on all ranks or on none: all-reduce the decision, or run the backward pass on a loss of zero. Other "
    "hardware will not help."
)


@dataclass(frozen=True)
class _Fault:
    """The first slip in one group of replicas, with the ranks to name for it and for later ones."""

    slip: Slip
    named: frozenset[Rank]
    sure: bool
    since: float

    @property
    def key(self) -> Hashable:
        return "slip", self.slip.communicator, self.slip.kind in SKIPPED_BATCHES


def with_slips(job: Job, now: float, memory: Mapping[Hashable, Any], hangs: list[Finding]) -> list[Finding]:
    """Return `hangs` and the findings for replicas' slips. A skipped batch takes over the mismatch that it led to."""
    alike: dict[Hashable, list[_Fault]] = defaultdict(list)
    for fault in _faults(job, now, memory):
        alike[fault.slip.kind, fault.slip.step, fault.sure].append(fault)
    findings: list[Finding] = []
    for faults in islice(alike.values(), MAX_SIMILAR):
        finding = _finding(job, faults)
        outcomes = [hang for hang in hangs if faults[0].slip.kind in SKIPPED_BATCHES and _follows(job, hang, finding)]
        hangs = [hang for hang in hangs if not any(hang is outcome for outcome in outcomes)]
        findings.append(_with_outcome(finding, outcomes[0]) if outcomes else finding)
    return hangs + with_total(findings, len(alike))


def _faults(job: Job, now: float, memory: Mapping[Hashable, Any]) -> list[_Fault]:
    """Return the faults. Ranks list only their latest slips, so the first is remembered."""
    faults = {key: known for key, known in memory.items() if isinstance(known, _Fault)}
    for slip in islice(unshared_slips(job), _MAX_SLIPS):
        fault = _vote(slip, now)
        first = faults.get(fault.key) or faults.get(("slip", slip.communicator, True))
        if first is None:
            faults[fault.key] = fault
        elif first.sure and fault.sure and len(slip.slipped) < len(slip.others):
            # Once replicas are out of step, the others seem to slip too. So only a minority is added.
            known = faults.get(fault.key, fault)
            faults[fault.key] = replace(known, named=known.named | fault.named)
    # A rank that skips a batch may also step early. That is one fault, and the different weights matter more.
    steps = {one.slip.communicator: one.named for one in faults.values() if one.slip.kind not in SKIPPED_BATCHES}
    return [
        one
        for one in faults.values()
        if one.slip.kind not in SKIPPED_BATCHES or one.named != steps.get(one.slip.communicator)
    ]


def _vote(slip: Slip, now: float) -> _Fault:
    if slip.kind in SKIPPED_BATCHES:  # no vote is needed, because the hook saw the backward pass left out
        return _Fault(slip, slip.slipped, True, now)
    if len(slip.slipped) == len(slip.others):
        return _Fault(slip, slip.slipped | slip.others, False, now)
    return _Fault(slip, min(slip.slipped, slip.others, key=len), True, now)


def _finding(job: Job, faults: list[_Fault]) -> Finding:
    first, sure = faults[0].slip, faults[0].sure
    slipped = {rank for fault in faults for rank in fault.slip.slipped}
    others = {rank for fault in faults for rank in fault.slip.others} - slipped
    named = {rank for fault in faults for rank in fault.named}
    did, peers_did, drifts = _WORDINGS[first.kind]
    did, skips_batch = did.format(first.step), first.kind in SKIPPED_BATCHES
    if named.isdisjoint(slipped):
        what = f"{listed(slipped).capitalize()} {did}, but {located(others).replace('R', 'r', 1)} {peers_did}."
    else:
        what = f"{located(slipped)} {did}, while {listed(others)} {peers_did}."
    later = named - slipped if not named.isdisjoint(slipped) and sure else set()
    effect = (
        "The replicas' weights have differed since."
        if drifts
        else "Unless it draws a batch in place of that one, it will run out of batches before its peers."
    )
    tie = f" There is no majority, but {listed(slipped)} left the pattern of earlier steps." * (not sure)
    both = f"{listed(slipped)}, which left the pattern, and on {listed(others)}"
    communicator = job.communicators.get(first.communicator)
    place = f"call {first.call} of {communicator.label if communicator else 'their communicator'}"
    vote = f"Is there a majority? {'Yes' if sure else 'No'}: {len(first.slipped)} against {len(first.others)}."
    return Finding(
        verdict=Verdict.STEP_MISMATCH if drifts else Verdict.OP_MISMATCH,
        severity=Severity.CRITICAL if drifts else Severity.WARNING,
        remedy=Remedy.FIX_CODE,
        anchor=f"{first.communicator:x}:slip:{first.call}",
        since=min(fault.since for fault in faults),
        culprits=numbers(named) if sure else (),
        suspects=() if sure else numbers(named),
        communicator=communicator.label if communicator else None,
        memory={fault.key: fault for fault in faults},
        summary=f"{what}{f' So did {listed(later)}, later.' * bool(later)}{tie} {effect}",
        evidence=(
            f"Until {place}, these ranks reduced their gradients and stepped in the same pattern.",
            "Step 1 is the optimizer's first in this process. If the job resumed, add the step that it resumed from.",
        ),
        path=(
            "Does a replica leave its pattern of forward passes, gradient reductions and optimizer steps? "
            f"Yes: {listed(slipped)}, at {place}.",
            "Do all replicas leave it there, as with a GradScaler? No.",
            *[vote] * (not skips_batch),
        ),
        action=(_BATCH_ACTION if skips_batch else _STEP_ACTION).format(
            step=first.step, ranks=listed(named) if sure else both
        )
        + f" Resume from a checkpoint saved before step {first.step}." * (skips_batch and drifts),
    )


def _follows(job: Job, hang: Finding, skip: Finding) -> bool:
    """Return whether a finding shows that ranks which skipped a batch are ahead of their peers."""
    skipped = set(skip.culprits)
    if hang.verdict is Verdict.EXITED:
        ranks = [job.ranks[number] for number in hang.named if number in job.ranks]
        finished = not any(rank.signal or rank.exit_code or rank.exception for rank in ranks)
        return finished and bool(hang.named) and skipped.issuperset(hang.named)
    odd = hang.left_pattern or hang.culprits
    if hang.kind != VerdictClass.INCONSISTENT:
        return False
    return skipped.issuperset(odd) if odd else not skipped.isdisjoint(hang.suspects)


def _with_outcome(skip: Finding, hang: Finding) -> Finding:
    """Return one finding for a skipped batch and for the mismatch or early exit that it led to."""
    cause = skip.summary.partition(". ")[0]
    return replace(
        hang,
        verdict=skip.verdict if skip.verdict is Verdict.STEP_MISMATCH else Verdict.OP_MISMATCH,
        severity=Severity.CRITICAL,
        remedy=Remedy.FIX_CODE,
        culprits=skip.culprits,
        suspects=(),
        waiting=tuple(sorted(hang.involved - set(skip.culprits))) if hang.waiting or hang.hung else (),
        memory=skip.memory,
        summary=f"{cause}. That put the ranks' calls out of step.",
        evidence=(*skip.evidence, f"As a result: {hang.summary}", *hang.evidence),
        path=(*hang.path, *skip.path),
        action=skip.action,
    )
