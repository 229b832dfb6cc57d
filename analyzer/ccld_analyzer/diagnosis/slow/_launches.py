"""So many small operations that their fixed cost outweighs their bytes. Nobody is at fault."""

from typing import NamedTuple

import numpy as np

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.job import Job
from ...state.operations import function_name
from ...state.ranks import STALE_AFTER_S
from ..finding import Finding
from ..units import amount, duration, size
from ._split import Split, split_time
from ._view import View

KEY = "launches"
_LEAST_COST = 0.1
# Fewer are an ordinary step's loss, norm and flags, however short the step. The second is for a job with no optimizer.
_FEWEST_A_STEP, _FEWEST_A_SECOND = 16, 100
# It must show in the newest pages of the accounts, and in those before: a burst, as of start-up's broadcasts, passes.
_NOW, _BEFORE = range(2), range(2, 4)
# A large job's ranks each tell of a period this seldom.
_LONGEST_PERIOD_S = 12.0


class Fusion(NamedTuple):
    """What fusing small collectives would do. Counts are of one rank, in a step or else in a second."""

    operations: float
    chained: float  # of those, with no computation since the one before
    unit: str
    gain: float  # as a share of step time
    place: int  # among the split's kinds, of the one that would save the most
    communicator: str

    @property
    def action(self) -> str:
        return (
            "Fuse them: flatten the tensors into one buffer and reduce that, as DDP's buckets do. Those whose results "
            "are needed at once can be captured in a CUDA graph, which saves their launches but not their latency."
        )


def fusion(job: Job, split: Split) -> Fusion | None:
    kinds, step_s = split.kinds, split.step_s
    if not kinds.saving_s.any():
        return None
    # Each rank has its own communicators, so a typical rank's count is that of all members over that of ranks.
    members = job.communicator_table.present[kinds.communicators] / len(job.ranks) * (step_s or 1)
    place = int(kinds.saving_s.argmax())
    return Fusion(
        operations=float(kinds.fusable @ members),
        chained=float(kinds.chained @ members),
        unit="step" if step_s else "second",
        gain=min(float(kinds.saving_s.sum()) / split.clock_s, 0.99),
        place=place,
        communicator=job.communicator_table.views[kinds.communicators[place]].label,
    )


def find_launch_overhead(view: View) -> Finding | None:
    job, known = view.job, view.memory.get(KEY)
    if not (known or job.accounts.pages > _BEFORE.start) or not (split := split_time(job, _NOW)):
        return None
    if view.now - job.accounts.received_at > STALE_AFTER_S + _LONGEST_PERIOD_S + 2 * (split.step_s or 0):
        return None
    if not (found := _worth_telling(job, split, 0.5 if known else 1.0)):
        return None
    if (since := known[0] if known else _onset(job, found)) is None:
        return None
    kinds, place = split.kinds, found.place
    communicator = job.communicator_table.views[kinds.communicators[place]]
    anchor = known[1] if known else f"{communicator.id:x}:{job.rank_table.operations.max()}:launches"
    many, each_s = f"{amount(found.operations)} small collectives a {found.unit}", split.step_s or 1
    step = f" of {duration(each_s)}" if split.step_s else ""
    fixed_s = kinds.saving_s[place] / split.span_s / len(communicator.members) / kinds.fusable[place]
    bytes_s = np.nan_to_num(kinds.each_s[place] - kinds.fixed_s[place])
    return Finding(
        verdict=Verdict.LAUNCH_OVERHEAD,
        severity=Severity.INFO,
        remedy=Remedy.FIX_CODE,
        anchor=anchor,
        since=since,
        communicator=communicator.label,
        slowdown=round(found.gain, 3),
        memory={KEY: (since, anchor)},
        summary=f"{many} could be fused, or captured in a CUDA graph, which would save up to {found.gain:.0%} of "
        f"{'step' if split.step_s else 'the'} time. No rank is at fault.",
        evidence=(
            f"Each {function_name(int(kinds.functions[place]))} of {size(kinds.bytes[place])} in {communicator.label} "
            f"has a fixed cost of {duration(fixed_s)}, and its bytes take about {duration(bytes_s)}.",
            f"That comes to {duration(found.gain * each_s)} in each {found.unit}{step}.",
            f"{amount(found.chained)} of them follow the one before with no computation between.",
            *["ccld cannot see whether computation hides them already."] * (not split.sees_overlap),
        ),
        path=(
            "Is a rank late, or a link slow? No.",
            f"Are there many operations whose fixed cost outweighs their bytes? Yes: {many}.",
            f"Does that cost {_LEAST_COST:.0%} of the time, and last? Yes: {found.gain:.0%}.",
        ),
        action=f"{found.action} Drain nothing.",
    )


def _onset(job: Job, found: Fusion) -> float | None:
    """None unless the earlier pages show it too. The less they do, the later in them it began."""
    if not ((split := split_time(job, _BEFORE)) and (before := _worth_telling(job, split, 1.0))):
        return None
    return job.accounts.begun_at(_NOW.stop) - split.span_s * min(before.gain / found.gain, 1)


def _worth_telling(job: Job, split: Split, ease: float) -> Fusion | None:
    found, fewest = fusion(job, split), _FEWEST_A_STEP if split.step_s else _FEWEST_A_SECOND
    return found if found and found.operations >= ease * fewest and found.gain >= ease * _LEAST_COST else None
