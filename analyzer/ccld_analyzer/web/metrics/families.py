"""Labels and constructors that the job metrics and the diagnosis metrics share."""

import hashlib
from collections.abc import Mapping, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...schema.report import JobSummary

Labels = tuple[str, ...]
# A mapping, since two jobs can share a name and Prometheus refuses a repeated series.
Series = Mapping[Labels, float]
JOB_LABELS = ("job_name", "attempt_id")


def job_name(job: JobSummary) -> str:
    return job.name or job.job or ""


def job_labels(job: JobSummary) -> tuple[str, str]:
    """Return a job's name and a unique id. Dashboards select by the id, because Grafana does not escape quotes."""
    return job_name(job), hashlib.blake2b(repr((job.job, job.attempt)).encode(), digest_size=6).hexdigest()


def family(name: str, meaning: str, labels: Sequence[str], series: Series) -> Metric:
    """Return a counter if `name` ends in `_total`, and otherwise a gauge."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(name, meaning, labels=labels)
    for values, value in series.items():
        metric.add_metric(values, value)
    return metric


def by_label(name: str, meaning: str, label: str, series: Mapping[str, float]) -> Metric:
    return family(name, meaning, [label], {(value,): amount for value, amount in series.items()})
