"""The root of the decision tree."""

from typing import NamedTuple

from ..state._job import Job
from ..state._wishes import Wishes
from ._finding import Finding
from ._hangs import find_hangs
from ._silence import find_silence
from .slow._slowdowns import find_slowdowns
from .slow._view import Memory, is_between_steps


class Assessment(NamedTuple):
    findings: list[Finding]
    wishes: Wishes
    between_steps: bool  # so nothing shows whether a slowdown goes on


def assess(job: Job, now: float, memory: Memory | None = None) -> Assessment:
    """`memory` is that of the findings which are still open. A slowdown stays on weaker evidence than it began on."""
    hangs, wishes = find_hangs(job, now)
    silence = [] if any(finding.about_silence for finding in hangs) else find_silence(job, now)
    between_steps = is_between_steps(job, now)
    slowdowns = [] if between_steps else find_slowdowns(job, now, memory or {})
    return Assessment(hangs + silence + slowdowns, wishes, between_steps)
