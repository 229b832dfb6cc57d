"""The metrics of jobs. The slowest rank is a value and never a label, which would in time create a series per rank."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from prometheus_client.core import Metric

from ...monitor.snapshot import JobSnapshot
from ...monitor.views.plan_sheet import PlanSheet
from ...monitor.views.roster import RankState, Roster
from ...schema.report import Diagnosis
from ...schema.verdicts import Severity
from ...state.columns import Column
from .families import JOB_LABELS, Labels, by_label, family, job_labels

MAX_JOBS, MAX_NAMED_RANKS, MAX_SILENT_AGENTS = 256, 4, 64
# The maximum series for one job, and the extra for its plans. Jobs with plans take more, so fewer of them fit.
_SERIES_PER_JOB, _SERIES_FOR_PLANS = 22, 18
_STATES = [state.name.lower() for state in RankState]
# A trainer plans each step differently, and scrapes are rare, so these metrics are means of recent steps.
_STEPS_AVERAGED = 16
_PLAN_FAMILIES = {
    "ccld_job_planned_seconds": ("A rank's planned computing time in a step.", ("of",)),
    "ccld_job_measured_seconds": ("A rank's measured computing time in a step.", ("of",)),
    "ccld_job_plan_parallel_size": ("A rank's largest sequence-parallel size in a step.", ("of",)),
    "ccld_job_plan_passes": ("A rank's gradient accumulation passes in a step.", ("of",)),
    "ccld_job_plan_recomputed_ratio": ("The largest share of layers that a rank recomputes in a step.", ("of",)),
}
_FAMILIES = {
    "ccld_job_info": ("1 for each attempt that has not ended.", ("job_key", "attempt", "user", "state")),
    "ccld_job_start_time_seconds": ("When the attempt began, in Unix time.", ()),
    "ccld_job_operations_total": ("Operations of all the job's ranks.", ()),
    "ccld_job_dropped_records_total": ("Ring records overwritten before an agent read them.", ()),
    "ccld_job_blind_spots": ("The number of things that ccld cannot see in the job.", ()),
    "ccld_job_ranks": ("The job's ranks, by state.", ("state",)),
    "ccld_job_steps_total": ("The highest optimizer step count of any rank.", ()),
    "ccld_job_step_seconds": ("The median of the ranks' recent step times.", ()),
    "ccld_job_compute_ratio": ("The share of a rank's recent time with no operation running.", ("of",)),
    "ccld_job_highest_compute_rank": ("The number of the rank whose compute ratio is the highest.", ()),
    "ccld_rank_compute_ratio": ("The compute ratio of a rank that an open diagnosis names.", ("rank", "host")),
    "ccld_job_plan_ratio": ("A rank's measured over planned computing time, relative to its peers.", ("of",)),
    "ccld_job_highest_plan_rank": ("The number of the rank whose plan ratio is the highest.", ()),
    "ccld_rank_plan_ratio": ("The plan ratio of a rank that an open diagnosis names.", ("rank", "host")),
    **_PLAN_FAMILIES,
}
Sample = tuple[str, Labels, float]  # a family's name, its labels after the job's, and a value


def job_metrics(jobs: Sequence[JobSnapshot], left_out: Counter[str]) -> Iterator[Metric]:
    live = [one for one in jobs if one.summary.state != "ended"]
    states = {"running": 0, "silent": 0} | Counter(one.summary.state for one in live if one.summary.state)
    yield by_label("ccld_jobs", "Attempts that have not ended.", "state", states)
    yield by_label("ccld_ranks", "Ranks of the attempts that have not ended.", "state", _count_states(live))
    silent = sorted(_silent_hosts([one.roster for one in live if one.roster]))
    yield family("ccld_silent_agents", "Hosts whose agent has stopped reporting its ranks.", (), {(): len(silent)})
    listed = dict.fromkeys(silent[:MAX_SILENT_AGENTS], 1)
    yield by_label("ccld_silent_agent_info", "1 for each host whose agent is silent.", "host", listed)
    series: dict[str, dict[Labels, float]] = defaultdict(dict)
    live.sort(key=_priority)
    sizes = (_SERIES_PER_JOB + _SERIES_FOR_PLANS * bool(one.roster and one.roster.sheet) for one in live)
    shown = live[: sum(total <= MAX_JOBS * _SERIES_PER_JOB for total in itertools.accumulate(sizes))]
    for one in shown:
        labels = job_labels(one.summary)
        for name, more, value in (*_totals(one), *(_rank_samples(one.roster, _unresolved(one)) if one.roster else ())):
            series[name][labels + more] = value
    for name, (meaning, more) in _FAMILIES.items():
        yield family(name, meaning, JOB_LABELS + more, series[name])
    left_out["jobs"], left_out["silent_agents"] = len(live) - len(shown), len(silent) - len(listed)


def _unresolved(live: JobSnapshot) -> list[Diagnosis]:
    return [one for one in live.diagnoses if one.state == "open"]


def _priority(live: JobSnapshot) -> tuple[object, ...]:
    """Sort jobs with a fault first, then the largest, then the oldest, so that the listed jobs rarely change."""
    job, troubled = live.summary, any(one.severity != Severity.INFO for one in _unresolved(live))
    return not troubled, -(job.world_size or job.ranks_seen), job.started_at.timestamp() if job.started_at else 0


def _count_states(live: Sequence[JobSnapshot]) -> dict[str, int]:
    states = np.concatenate([np.empty(0, np.uint8), *(one.roster.state for one in live if one.roster)])
    counts = np.bincount(states, minlength=len(_STATES)).tolist()
    expected = sum(max(one.summary.world_size or 0, one.summary.ranks_seen) for one in live)
    counts[RankState.UNHEARD] += max(expected - len(states), 0)
    return dict(zip(_STATES, counts, strict=True))


def _silent_hosts(rosters: Sequence[Roster]) -> set[str]:
    code = int(RankState.SILENT)  # numpy is slow to compare with an enum
    places = (one.places[row] for one in rosters for row in (one.state == code).nonzero()[0].tolist())
    return {place.host for place in places if place.host}


def _totals(live: JobSnapshot) -> Iterator[Sample]:
    job = live.summary
    yield "ccld_job_info", (job.job or "", str(job.attempt), job.user or "", job.state or ""), 1
    if job.started_at:
        yield "ccld_job_start_time_seconds", (), job.started_at.timestamp()
    yield "ccld_job_operations_total", (), job.operations
    yield "ccld_job_dropped_records_total", (), job.dropped_records
    yield "ccld_job_blind_spots", (), len(job.blind_spots)
    for state, count in _count_states([live]).items():
        yield "ccld_job_ranks", (state,), count


def _rank_samples(roster: Roster, unresolved: Sequence[Diagnosis]) -> Iterator[Sample]:
    yield "ccld_job_steps_total", (), float(roster.steps.max(initial=0))
    if len(steps_s := np.sort(roster.step_s[np.isfinite(roster.step_s)])):
        yield "ccld_job_step_seconds", (), float(steps_s[len(steps_s) // 2])
    yield from _ratios("compute", roster.compute_ratio, roster, unresolved)
    if roster.sheet:
        yield from _ratios("plan", roster.sheet.ratio, roster, unresolved)
        yield from _plan_samples(roster.sheet)


def _ratios(kind: str, ratios: Column, roster: Roster, unresolved: Sequence[Diagnosis]) -> Iterator[Sample]:
    known = np.flatnonzero(np.isfinite(ratios))
    if not len(known):
        return
    rows = known[ratios[known].argsort()]
    for which, place in (("lowest", 0), ("median", (len(rows) - 1) // 2), ("highest", -1)):
        yield f"ccld_job_{kind}_ratio", (which,), float(ratios[rows[place]])
    yield f"ccld_job_highest_{kind}_rank", (), float(roster.number[rows[-1]])
    named = [rank for one in unresolved for rank in one.culprits[:MAX_NAMED_RANKS]]
    named += [rank for one in unresolved for rank in one.suspects[:MAX_NAMED_RANKS]]
    for rank in named[:MAX_NAMED_RANKS]:
        for row in known[roster.number[known] == rank.rank]:
            yield f"ccld_rank_{kind}_ratio", (str(rank.rank), rank.host or ""), float(ratios[row])


def _plan_samples(sheet: PlanSheet) -> Iterator[Sample]:
    """Yield two samples for each plan metric: the mean over all ranks, and the mean of each step's highest rank."""
    measured = (sheet.plans["step"] >= 0) & np.isfinite(sheet.plans["measured_s"])
    ranks = measured.sum(axis=0)
    # Agents report in turn, so the newest steps lack some ranks.
    steps = np.flatnonzero(ranks == max(ranks.max(), 1))[:_STEPS_AVERAGED]
    if not len(steps):
        return
    plans, measured = sheet.plans.take(steps, axis=1), measured[:, steps]
    recomputed = np.minimum(plans["recomputed_layers"] / np.maximum(plans["layers"], 1), 1)
    figures = plans["planned_s"], plans["measured_s"], plans["parallel_size"], plans["passes"], recomputed
    for name, values in zip(_PLAN_FAMILIES, figures, strict=True):
        yield name, ("mean",), float(values[measured].mean())
        yield name, ("highest",), float(np.where(measured, values, 0).max(axis=0).mean())
