"""The root of the decision tree."""

from typing import NamedTuple

from ..state._job import Job
from ..state._pause import is_paused
from ..state._wishes import Wishes
from ._finding import Finding
from ._hangs import find_hangs
from ._paused_jobs import excuse_pause
from ._silence import find_silence
from .slow._slowdowns import find_slowdowns
from .slow._view import Memory, is_between_steps


class Assessment(NamedTuple):
    findings: list[Finding]
    wishes: Wishes
    untimed: bool  # nothing shows whether a slowdown goes on, as between steps


def assess(job: Job, now: float, memory: Memory | None = None, *, timed: bool = True) -> Assessment:
    """`memory` is that of the findings which are still open. A slowdown stays on weaker evidence than it began on."""
    hangs, wishes = find_hangs(job, now)
    silence = [] if any(finding.about_silence for finding in hangs) else find_silence(job, now)
    # After a timeout, ranks dump their Flight Recorders and collect garbage on the way.
    untimed = not timed or is_between_steps(job, now) or bool(job.rank_table.timed_out.any())
    untimed = untimed or is_paused(job.rank_table, now) or job.pause.spoils_timing(now)
    slowdowns = [] if untimed else find_slowdowns(job, now, memory or {})
    return Assessment(excuse_pause(job, now, hangs + silence) + slowdowns, wishes, untimed)
