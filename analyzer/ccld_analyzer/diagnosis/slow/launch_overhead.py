"""The rule for jobs with so many small collectives that their fixed cost exceeds the cost of their bytes."""

from typing import NamedTuple

import numpy as np

from ...schema.verdicts import Verdict
from ...state.job import Job
from ...state.operations import function_name
from ...state.ranks import STALE_AFTER_S
from ..finding import Finding
from ..units import amount, duration, size
from .measures.time_split import Split, split_time
from .measures.view import Start, View
from .slowdown import advice

KEY = "launches"
_MIN_COST = 0.1
# An ordinary step needs a few for its loss, norm and flags. The second limit is for jobs with no optimizer.
_MIN_PER_STEP, _MIN_PER_SECOND = 16, 100
# The overhead must show in the newest pages of the accounts and in earlier ones, to rule out a start-up burst.
_NOW, _BEFORE = range(2), range(2, 4)
# In a large job, each rank reports its totals only this often.
_LONGEST_PERIOD_S = 12.0
HOW_TO_FUSE = (
    "Fuse them: flatten the tensors into one buffer and reduce that, as DDP's buckets do. If each result is needed "
    "immediately, capture them in a CUDA graph, which saves their launches but not their latency."
)


class Fusion(NamedTuple):
    """What fusing small collectives would save. Counts are for one rank, per `unit`: a step or a second."""

    operations: float
    chained: float  # how many of them directly follow another, with no computation between
    unit: str
    gain: float  # as a share of step time
    place: int  # the index in Split.kinds of the collective that would save the most
    communicator: str


def fusion(job: Job, split: Split) -> Fusion | None:
    kinds, step_s = split.kinds, split.step_s
    if not kinds.saving_s.any():
        return None
    # Ranks are in different communicators, so a typical rank's count is the members' total over the number of ranks.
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
    if not (found := _worth_fusing(job, split, view.relax(KEY))):
        return None
    if (since := known.since if known else _onset(job, found)) is None:
        return None
    kinds, place = split.kinds, found.place
    communicator = job.communicator_table.views[kinds.communicators[place]]
    start = known or Start(since, f"{communicator.id:x}:{job.rank_table.operations.max()}:launches")
    many, each_s = f"{amount(found.operations)} small collectives per {found.unit}", split.step_s or 1
    step = f" of {duration(each_s)}" if split.step_s else ""
    fixed_s = kinds.saving_s[place] / split.span_s / len(communicator.members) / kinds.fusable[place]
    bytes_s = np.nan_to_num(kinds.each_s[place] - kinds.fixed_s[place])
    return advice(
        Verdict.LAUNCH_OVERHEAD,
        start,
        found.gain,
        communicator=communicator.label,
        memory={KEY: start},
        summary=f"{many} could be fused, or captured in a CUDA graph, which would save up to {found.gain:.0%} of "
        f"{'step' if split.step_s else 'the'} time. No rank is at fault.",
        evidence=(
            f"Each {function_name(int(kinds.functions[place]))} of {size(kinds.bytes[place])} in {communicator.label} "
            f"has a fixed cost of {duration(fixed_s)}, and its bytes take about {duration(bytes_s)}.",
            f"The fixed costs add up to {duration(found.gain * each_s)} in each {found.unit}{step}.",
            f"{amount(found.chained)} of these collectives directly follow another, with no computation between.",
            *["ccld cannot see whether computation hides them already."] * (not split.sees_overlap),
        ),
        path=(
            "Is a rank late, or a link slow? No.",
            f"Are there many operations whose fixed cost exceeds the cost of their bytes? Yes: {many}.",
            f"Does this keep costing at least {_MIN_COST:.0%} of the time? Yes: {found.gain:.0%}.",
        ),
        action=f"{HOW_TO_FUSE} Drain nothing.",
    )


def _onset(job: Job, found: Fusion) -> float | None:
    """Estimate when the overhead began, from how much of it the earlier pages show; None if too little."""
    if not ((split := split_time(job, _BEFORE)) and (before := _worth_fusing(job, split, 1.0))):
        return None
    return job.accounts.begun_at(_NOW.stop) - split.span_s * min(before.gain / found.gain, 1)


def _worth_fusing(job: Job, split: Split, relax: float) -> Fusion | None:
    found, minimum = fusion(job, split), _MIN_PER_STEP if split.step_s else _MIN_PER_SECOND
    return found if found and found.operations >= relax * minimum and found.gain >= relax * _MIN_COST else None
