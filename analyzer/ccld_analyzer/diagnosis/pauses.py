"""Long pauses, such as rollouts and uploads: where they are in the code, and that they are no slowdown."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

from ..schema.stacks import user_frames
from ..schema.verdicts import Verdict
from ..state.answers import Examination
from ..state.job import Job
from ..state.long_pauses import Site
from .finding import Finding
from .places import DATA_LOADER, place_of

# A pause at a known place is a stall once it lasts this many times the longest one there.
OVERRUN = 3
# The slow rules take medians, which pauses sway only if they fill this share of the time.
_SWAYING_SHARE = 0.4
_STACKS_REMEMBERED = 256
# Each host may keep the same code in another folder.
_FOLDER = re.compile(r"(?<= \().*/")


def site_of(examination: Examination | None) -> Site | None:
    """Return where a rank's training thread is, or None if there is no stack."""
    place = place_of(examination)
    return place and _site(place.frames, place.awaited if place.waits_for == DATA_LOADER else ())


@lru_cache(_STACKS_REMEMBERED)
def _site(frames: tuple[str, ...], worker: tuple[str, ...]) -> Site:
    user = user_frames(frames)
    called = [frame for frame in takewhile(lambda frame: frame not in user, frames) if "-packages/" in frame]
    return Site(_portable(user), _portable(called), worker=_portable(user_frames(worker)) if worker else None)


def _portable(frames: Sequence[str]) -> tuple[str, ...]:
    return tuple(_FOLDER.sub("", frame) for frame in reversed(frames))


def without_pauses(job: Job, now: float, slowdowns: list[Finding]) -> list[Finding]:
    """Drop the findings of lateness and uneven work that only restate the job's long pauses."""
    return [finding for finding in slowdowns if not _is_made_of_pauses(job, now, finding)]


def _is_made_of_pauses(job: Job, now: float, finding: Finding) -> bool:
    if finding.verdict not in (Verdict.STRAGGLER, Verdict.WORKLOAD_IMBALANCE):
        return False
    named = set(finding.named)
    pauses = [one for one in job.long_pauses.past if one.ended_at > finding.since and (named & one.ranks or not named)]
    if not pauses or named.difference(*(one.ranks for one in pauses)):
        return False
    span_s = now - min(finding.since, pauses[0].began_at)
    return sum(one.ended_at - one.began_at for one in pauses) >= _SWAYING_SHARE * span_s
