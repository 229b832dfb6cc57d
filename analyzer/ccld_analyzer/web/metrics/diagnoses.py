"""The metrics of diagnoses. When there are too many, the most severe are kept, and among those the oldest."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import Metric

from ...schema.report import Diagnosis, JobSummary, NamedRank, rank_spans
from ...schema.verdicts import Severity
from .families import JOB_LABELS, Labels, by_label, family, job_labels, job_name

MAX_OPEN, MAX_CULPRITS, MAX_DESCRIBED = 4096, 4096, 1024
_MAX_LISTED = 8  # hosts, or runs of ranks, in one label
_VERDICT = ("class", "cause", "severity", "remedy")
_NAMED = ("rank", "host", "suspect_rank", "suspect_host")
# The help and the value of each ccld_diagnosis_* gauge. A value of None gives no series.
_GAUGES: dict[str, tuple[str, Callable[[Diagnosis], float | None]]] = {
    "start_time_seconds": ("When the fault began, in Unix time.", lambda one: one.started_at.timestamp()),
    "end_time_seconds": (
        "When the analyzer learned that the job had ended, in Unix time.",
        lambda one: one.updated_at.timestamp() if one.resolved_at else None,
    ),
    "waiting_ranks": ("Ranks that the fault blocks.", lambda one: len(one.waiting) if one.state == "open" else None),
    "slowdown_ratio": ("The share of step time lost.", lambda one: one.slowdown if one.state == "open" else None),
}

Found = tuple[JobSummary, Diagnosis]


def diagnosis_metrics(found: Sequence[Found], left_out: Counter[str]) -> Iterator[Metric]:
    # A crash, or a hang that is stopped, ends its job between two scrapes. Alerts must still fire for it.
    alerting = sorted(
        (pair for pair in found if pair[1].state == "open" or pair[1].resolution == "job_ended"), key=_urgency
    )
    unresolved = [pair for pair in alerting if pair[1].state == "open"]
    faults = [pair for pair in unresolved if pair[1].severity != Severity.INFO]
    counts = dict.fromkeys(map(str, Severity), 0) | Counter(diagnosis.severity for _, diagnosis in unresolved)
    yield by_label("ccld_diagnoses", "Open diagnoses.", "severity", counts)
    yield family(
        "ccld_diagnosis_open",
        "1 for each open diagnosis.",
        ["job_name", "id", "class", "cause", "severity"],
        {(job_name(job), one.id, one.kind, one.cause, one.severity): 1 for job, one in unresolved[:MAX_OPEN]},
    )
    yield family(
        "ccld_culprit",
        "1 for each culprit of an open warning or critical diagnosis.",
        ["job_name", "rank", "host", "class", "cause"],
        dict.fromkeys(itertools.islice(_culprits(faults), MAX_CULPRITS), 1),
    )
    yield from _descriptions(alerting[:MAX_DESCRIBED])
    left_out["open_diagnoses"] = max(len(unresolved) - MAX_OPEN, 0)
    left_out["culprits"] = max(sum(len(one.culprits) for _, one in faults) - MAX_CULPRITS, 0)
    left_out["described_diagnoses"] = max(len(alerting) - MAX_DESCRIBED, 0)


def _urgency(found: Found) -> tuple[object, ...]:
    one = found[1]
    advice, critical = one.severity == Severity.INFO, one.severity == Severity.CRITICAL
    return advice, one.state != "open", not critical, one.detected_at, one.id


def _culprits(found: Sequence[Found]) -> Iterator[Labels]:
    """Yield each diagnosis's first culprit, then each one's second, so that a huge diagnosis hides no other."""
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
        "1 for each diagnosis that is open, or was open when its job recently ended. Rank and host are those blamed.",
        [*labels, "job_key", "attempt", "state", *_VERDICT, *_NAMED],
        {(*key, *_describe(one)): 1 for key, one in keyed.items()},
    )
    for name, (meaning, read) in _GAUGES.items():
        values = ((key, read(one)) for key, one in keyed.items())
        yield family(f"ccld_diagnosis_{name}", meaning, labels, {key: one for key, one in values if one is not None})


def _describe(one: Diagnosis) -> Labels:
    verdict = one.kind, one.cause, one.severity, one.remedy
    culprit_hosts, suspect_hosts = ({rank.host for rank in side if rank.host} for side in (one.culprits, one.suspects))
    ports_down = one.blamed_hosts() - culprit_hosts
    culprits = _labels_for(one.culprits, culprit_hosts | ports_down)
    suspects = _labels_for(one.suspects, suspect_hosts - ports_down)
    return one.job, str(one.attempt), one.state, *verdict, *culprits, *suspects


def _labels_for(named: Sequence[NamedRank], on: set[str]) -> tuple[str, str]:
    """Format `named` as a rank label such as `0-3,7`, and the hosts `on` as a label such as `node-a,node-b`."""
    runs, hosts = list(rank_spans(sorted({one.rank for one in named if one.rank is not None}))), sorted(on)
    spans = [f"{first}-{last}" if last > first else str(first) for first, last in runs[:_MAX_LISTED]]
    more_ranks = sum(last - first + 1 for first, last in runs[_MAX_LISTED:])
    return _join(spans, more_ranks), _join(hosts[:_MAX_LISTED], len(hosts[_MAX_LISTED:]))


def _join(items: Sequence[str], more: int) -> str:
    return ",".join(items) + (f" and {more} more" if more else "")
