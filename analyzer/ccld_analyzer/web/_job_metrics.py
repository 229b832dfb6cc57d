"""The series of jobs. No label follows whichever rank is extreme, for that would in time make a series of each rank."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from prometheus_client.core import Metric

from .._roster import RankState, Roster
from ..schema.report import Diagnosis, JobSummary
from ..schema.verdicts import Severity
from ..state.columns import Column
from ._plan_metrics import PLAN_FAMILIES, plan_samples
from ._series import JOB_LABELS, Labels, Sample, by_label, family, job_labels

MOST_JOBS, MOST_NAMED_RANKS, MOST_SILENT_AGENTS = 256, 4, 64
# The most series of a job, and those that its plans add. Jobs with plans take more room, so fewer of them are listed.
_OF_A_JOB, _OF_PLANS = 22, 18
_STATES = [state.name.lower() for state in RankState]
_FAMILIES = {
    "ccld_job_info": ("1 for each attempt that has not ended.", ("job_key", "attempt", "user", "state")),
    "ccld_job_start_time_seconds": ("When it began, in Unix time.", ()),
    "ccld_job_operations_total": ("Operations of all its ranks.", ()),
    "ccld_job_dropped_records_total": ("Its records that were overwritten before an agent read them.", ()),
    "ccld_job_blind_spots": ("The things that ccld cannot see of it.", ()),
    "ccld_job_ranks": ("Its ranks.", ("state",)),
    "ccld_job_steps_total": ("Optimizer steps of the rank that has made most.", ()),
    "ccld_job_step_seconds": ("The median of its ranks' recent step times.", ()),
    "ccld_job_compute_ratio": ("The share of a rank's recent time with no operation running.", ("of",)),
    "ccld_job_highest_compute_rank": ("The number of the rank whose compute ratio is the highest.", ()),
    "ccld_rank_compute_ratio": ("The compute ratio of a rank that an open diagnosis names.", ("rank", "host")),
    "ccld_job_plan_ratio": ("A rank's recent computing time over its plans', at its peers' pace.", ("of",)),
    "ccld_job_highest_plan_rank": ("The number of the rank whose plan ratio is the highest.", ()),
    "ccld_rank_plan_ratio": ("The plan ratio of a rank that an open diagnosis names.", ("rank", "host")),
    **PLAN_FAMILIES,
}

Job = tuple[JobSummary, list[Diagnosis]]
Rosters = Mapping[tuple[str, int], Roster]


class _Live(NamedTuple):
    job: JobSummary
    unresolved: list[Diagnosis]
    roster: Roster | None


def job_metrics(jobs: Sequence[Job], rosters: Rosters, left_out: Counter[str]) -> Iterator[Metric]:
    live = [
        _Live(job, [one for one in diagnoses if one.state == "open"], rosters.get((job.job or "", job.attempt or 0)))
        for job, diagnoses in jobs
        if job.state != "ended"
    ]
    states = {"running": 0, "silent": 0} | Counter(one.job.state for one in live if one.job.state)
    yield by_label("ccld_jobs", "Attempts that have not ended.", "state", states)
    yield by_label("ccld_ranks", "Ranks of the attempts that have not ended.", "state", _count_states(live))
    silent = sorted(_silent_hosts([one.roster for one in live if one.roster]))
    yield family("ccld_silent_agents", "Hosts whose agent has stopped reporting its ranks.", (), {(): len(silent)})
    listed = dict.fromkeys(silent[:MOST_SILENT_AGENTS], 1)
    yield by_label("ccld_silent_agent_info", "1 for each host whose agent is silent.", "host", listed)
    series: dict[str, dict[Labels, float]] = defaultdict(dict)
    live.sort(key=_interest)
    sizes = itertools.accumulate(_OF_A_JOB + _OF_PLANS * bool(one.roster and one.roster.sheet) for one in live)
    shown = live[: sum(size <= MOST_JOBS * _OF_A_JOB for size in sizes)]
    for one in shown:
        labels = job_labels(one.job)
        for name, more, value in (*_totals(one), *(_pace(one.roster, one.unresolved) if one.roster else ())):
            series[name][labels + more] = value
    for name, (meaning, more) in _FAMILIES.items():
        yield family(name, meaning, JOB_LABELS + more, series[name])
    left_out["jobs"], left_out["silent_agents"] = len(live) - len(shown), len(silent) - len(listed)


def _interest(live: _Live) -> tuple[object, ...]:
    """Those in trouble first, then the largest, then the oldest, so that the choice seldom changes."""
    job, troubled = live.job, any(one.severity != Severity.INFO for one in live.unresolved)
    return not troubled, -(job.world_size or job.ranks_seen), job.started_at.timestamp() if job.started_at else 0


def _count_states(live: Sequence[_Live]) -> dict[str, int]:
    states = np.concatenate([np.empty(0, np.uint8), *(one.roster.state for one in live if one.roster)])
    counts = np.bincount(states, minlength=len(_STATES)).tolist()
    counts[RankState.UNHEARD] += max(
        sum(max(job.world_size or 0, job.ranks_seen) for job, _, _ in live) - len(states), 0
    )
    return dict(zip(_STATES, counts, strict=True))


def _silent_hosts(rosters: Sequence[Roster]) -> set[str]:
    code = int(RankState.SILENT)  # numpy is slow to compare with an enum
    places = (one.places[row] for one in rosters for row in (one.state == code).nonzero()[0].tolist())
    return {place.host for place in places if place.host}


def _totals(live: _Live) -> Iterator[Sample]:
    job = live.job
    yield "ccld_job_info", (job.job or "", str(job.attempt), job.user or "", job.state or ""), 1
    if job.started_at:
        yield "ccld_job_start_time_seconds", (), job.started_at.timestamp()
    yield "ccld_job_operations_total", (), job.operations
    yield "ccld_job_dropped_records_total", (), job.dropped_records
    yield "ccld_job_blind_spots", (), len(job.blind_spots)
    for state, count in _count_states([live]).items():
        yield "ccld_job_ranks", (state,), count


def _pace(roster: Roster, unresolved: Sequence[Diagnosis]) -> Iterator[Sample]:
    yield "ccld_job_steps_total", (), float(roster.steps.max(initial=0))
    if len(steps_s := np.sort(roster.step_s[np.isfinite(roster.step_s)])):
        yield "ccld_job_step_seconds", (), float(steps_s[len(steps_s) // 2])
    yield from _ratios("compute", roster.compute_ratio, roster, unresolved)
    if roster.sheet:
        yield from _ratios("plan", roster.sheet.ratio, roster, unresolved)
        yield from plan_samples(roster.sheet)


def _ratios(kind: str, ratios: Column, roster: Roster, unresolved: Sequence[Diagnosis]) -> Iterator[Sample]:
    known = np.flatnonzero(np.isfinite(ratios))
    if not len(known):
        return
    rows = known[ratios[known].argsort()]
    for which, place in (("lowest", 0), ("median", (len(rows) - 1) // 2), ("highest", -1)):
        yield f"ccld_job_{kind}_ratio", (which,), float(ratios[rows[place]])
    yield f"ccld_job_highest_{kind}_rank", (), float(roster.number[rows[-1]])
    named = [rank for one in unresolved for rank in one.culprits[:MOST_NAMED_RANKS]]
    named += [rank for one in unresolved for rank in one.suspects[:MOST_NAMED_RANKS]]
    for rank in named[:MOST_NAMED_RANKS]:
        for row in known[roster.number[known] == rank.rank]:
            yield f"ccld_rank_{kind}_ratio", (str(rank.rank), rank.host or ""), float(ratios[row])
