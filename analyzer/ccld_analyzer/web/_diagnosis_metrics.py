"""The series of diagnoses. Past a limit, the most severe are kept, and of those the oldest."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client.core import Metric

from ..schema.report import Diagnosis, JobSummary, NamedRank
from ..schema.verdicts import Severity
from ._series import JOB_LABELS, Labels, by_label, family, job_labels, job_name

MOST_OPEN, MOST_CULPRITS, MOST_DESCRIBED = 4096, 4096, 1024
_MOST_LISTED = 8  # hosts, or runs of ranks, in one label
_VERDICT = ("class", "cause", "severity", "remedy")
_NAMED = ("rank", "host", "suspect_rank", "suspect_host")

Found = tuple[JobSummary, Diagnosis]


def diagnosis_metrics(found: Sequence[Found], left_out: Counter[str]) -> Iterator[Metric]:
    # A crash, or a hang that is stopped, ends its job between two scrapes. Alerts must still hear of it.
    told = sorted(
        (pair for pair in found if pair[1].state == "open" or pair[1].resolution == "job_ended"), key=_urgency
    )
    unresolved = [pair for pair in told if pair[1].state == "open"]
    counts = dict.fromkeys(map(str, Severity), 0) | Counter(diagnosis.severity for _, diagnosis in unresolved)
    yield by_label("ccld_diagnoses", "Open diagnoses.", "severity", counts)
    yield family(
        "ccld_diagnosis_open",
        "1 for each open diagnosis.",
        ["job_name", "id", "class", "cause", "severity"],
        {(job_name(job), one.id, one.kind, one.cause, one.severity): 1 for job, one in unresolved[:MOST_OPEN]},
    )
    yield family(
        "ccld_culprit",
        "1 for each culprit of an open diagnosis.",
        ["job_name", "rank", "host", "class", "cause"],
        dict.fromkeys(itertools.islice(_culprits(unresolved), MOST_CULPRITS), 1),
    )
    yield from _descriptions(told[:MOST_DESCRIBED])
    left_out["open_diagnoses"] = max(len(unresolved) - MOST_OPEN, 0)
    left_out["culprits"] = max(sum(len(one.culprits) for _, one in unresolved) - MOST_CULPRITS, 0)
    left_out["described_diagnoses"] = max(len(told) - MOST_DESCRIBED, 0)


def _urgency(found: Found) -> tuple[object, ...]:
    one = found[1]
    return (
        one.severity == Severity.INFO,
        one.state != "open",
        one.severity != Severity.CRITICAL,
        one.detected_at,
        one.id,
    )


def _culprits(found: Sequence[Found]) -> Iterator[Labels]:
    """The first of each diagnosis, then the second, so that one with thousands hides no other's."""
    for place in itertools.count():
        if not (found := [pair for pair in found if place < len(pair[1].culprits)]):
            return
        for job, one in found:
            culprit = one.culprits[place]
            yield job_name(job), str(culprit.rank), culprit.host or "", one.kind, one.cause


def _descriptions(found: Sequence[Found]) -> Iterator[Metric]:
    labels = (*JOB_LABELS, "id")
    keyed = {(*job_labels(job), one.id): one for job, one in found}
    yield family(
        "ccld_diagnosis_info",
        "1 for each diagnosis that is open, or was when its job ended a while ago. Rank and host are those convicted.",
        [*labels, "job_key", "attempt", "state", *_VERDICT, *_NAMED],
        {(*key, *_describe(one)): 1 for key, one in keyed.items()},
    )
    yield family(
        "ccld_diagnosis_start_time_seconds",
        "When its fault began, in Unix time.",
        labels,
        {key: one.started_at.timestamp() for key, one in keyed.items()},
    )
    yield family(
        "ccld_diagnosis_end_time_seconds",
        "When the analyzer learned that its job had ended, in Unix time.",
        labels,
        {key: one.updated_at.timestamp() for key, one in keyed.items() if one.resolved_at},
    )
    yield family(
        "ccld_diagnosis_waiting_ranks",
        "The ranks that it holds up.",
        labels,
        {key: len(one.waiting) for key, one in keyed.items() if one.state == "open"},
    )
    yield family(
        "ccld_diagnosis_slowdown_ratio",
        "The share of step time that a slowdown costs.",
        labels,
        {key: one.slowdown for key, one in keyed.items() if one.state == "open" and one.slowdown is not None},
    )


def _describe(one: Diagnosis) -> Labels:
    verdict = one.kind, one.cause, one.severity, one.remedy
    at_fault, suspected = ({rank.host for rank in side if rank.host} for side in (one.culprits, one.suspects))
    with_dead_ports = one.convicted_hosts() - at_fault
    named = *_list(one.culprits, at_fault | with_dead_ports), *_list(one.suspects, suspected - with_dead_ports)
    return one.job, str(one.attempt), one.state, *verdict, *named


def _list(named: Sequence[NamedRank], on: set[str]) -> tuple[str, str]:
    """As in `0-3,7` and `node-a,node-b`."""
    runs: list[list[int]] = []
    for rank in sorted({one.rank for one in named if one.rank is not None}):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spans = [f"{first}-{last}" if last > first else str(first) for first, last in runs[:_MOST_LISTED]]
    hosts = sorted(on)
    more_ranks = sum(last - first + 1 for first, last in runs[_MOST_LISTED:])
    return _join(spans, more_ranks), _join(hosts[:_MOST_LISTED], len(hosts[_MOST_LISTED:]))


def _join(items: Sequence[str], more: int) -> str:
    return ",".join(items) + (f" and {more} more" if more else "")
