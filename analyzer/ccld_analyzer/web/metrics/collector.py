"""The collector that computes job and diagnosis metrics from the latest snapshots at each scrape."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from ...monitor.snapshot import JobSnapshot
from ...schema.report import JobSummary
from .diagnoses import diagnosis_metrics
from .families import by_label
from .jobs import job_metrics


class Metrics(Collector):
    def __init__(self, snapshots: Callable[[], Sequence[JobSnapshot]]) -> None:
        self._snapshots, self._totals = snapshots, _Totals()

    def collect(self) -> Iterator[Metric]:
        jobs, left_out = self._snapshots(), Counter[str]()
        yield from diagnosis_metrics([(job.summary, one) for job in jobs for one in job.diagnoses], left_out)
        yield from job_metrics(jobs, left_out)
        yield by_label("ccld_left_out", "Items that have no series because a limit was reached.", "kind", left_out)
        operations, dropped = self._totals.update([job.summary for job in jobs])
        yield CounterMetricFamily("ccld_operations", "Operations of all jobs' ranks.", operations)
        yield CounterMetricFamily("ccld_dropped_records", "Records overwritten before an agent read them.", dropped)


class _Totals:
    """Counters summed over all jobs. They never decrease, even when the analyzer drops an ended job."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # two Prometheus servers may scrape at once
        self._counted: dict[tuple[str | None, int | None], tuple[int, int]] = {}
        self._sums, self._began_at = (0, 0), int(time.time())

    def update(self, jobs: Sequence[JobSummary]) -> tuple[int, int]:
        with self._lock:
            (operations, dropped), counted = self._sums, {}
            for job in jobs:
                key, now = (job.job, job.attempt), (job.operations, job.dropped_records)
                # Skip what a job did before the analyzer restarted, which would look like a burst.
                inherited = job.started_at is not None and job.started_at.timestamp() < self._began_at
                before = self._counted.get(key, now if inherited else (0, 0))
                counted[key] = after = max(now[0], before[0]), max(now[1], before[1])
                operations, dropped = operations + after[0] - before[0], dropped + after[1] - before[1]
            self._sums, self._counted = (operations, dropped), counted
            return self._sums
