"""The entry point of diagnosis: runs the hang rules and the slowdown rules on one job."""

from typing import NamedTuple

from ..state.job import Job
from ..state.pause import is_paused
from ..state.requests import Requests
from .finding import Finding
from .hang.paused_jobs import discount_pause
from .hang.replicas import with_slips
from .hang.rules import find_hangs
from .hang.silence import find_silence
from .hang.stalled_starts import find_stalled_start
from .pauses import without_pauses
from .slow.measures.view import Memory, is_between_steps
from .slow.rules import find_slowdowns


class Assessment(NamedTuple):
    findings: list[Finding]
    requests: Requests
    untimed: bool  # slowdowns were not assessed, as between steps, so an open one may still go on


def assess(job: Job, now: float, memory: Memory | None = None, *, timed: bool = True) -> Assessment:
    """Return the job's findings, and what to ask its agents for.

    `memory` comes from the findings that are still open: a slowdown needs less evidence to stay open than to open.
    """
    if not job.ranks:
        return Assessment(*find_stalled_start(job, now), untimed=True)
    hangs, requests = find_hangs(job, now)
    hangs = with_slips(job, now, memory or {}, hangs)
    silence = [] if any(finding.about_silence for finding in hangs) else find_silence(job, now)
    # After a timeout, ranks dump their Flight Recorders and collect garbage, which distorts their timing.
    untimed = not timed or is_between_steps(job, now) or bool(job.rank_table.timed_out.any())
    untimed = untimed or is_paused(job.rank_table, now) or job.pause.distorts_timing(now)
    slowdowns = [] if untimed else without_pauses(job, now, find_slowdowns(job, now, memory or {}))
    return Assessment(discount_pause(job, now, hangs + silence) + slowdowns, requests, untimed)
