"""The root of the decision tree."""

from typing import NamedTuple

from ..state._job import Job
from ..state._wishes import Wishes
from ._finding import Finding
from ._hangs import find_hangs
from ._silence import find_silence
from ._stragglers import find_stragglers


class Assessment(NamedTuple):
    findings: list[Finding]
    wishes: Wishes


def assess(job: Job, now: float, known_stragglers: frozenset[int] = frozenset()) -> Assessment:
    hangs, wishes = find_hangs(job, now)
    silence = [] if any(finding.about_silence for finding in hangs) else find_silence(job, now)
    return Assessment(hangs + silence + find_stragglers(job, now, known_stragglers), wishes)
