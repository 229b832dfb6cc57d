"""Prometheus metrics, worked out at each scrape from what the analyzer holds."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ..schema.report import JobSummary
from ..service.analyzer import Analyzer
from ..service.grpc_service import Service
from ..service.lag import LAG_BOUNDS_S
from ._diagnosis_metrics import diagnosis_metrics
from ._job_metrics import job_metrics
from ._series import by_label


class Metrics(Collector):
    def __init__(self, analyzer: Analyzer, service: Service) -> None:
        self._analyzer, self._service = analyzer, service
        self._version, self._totals = version("ccld"), _Totals()

    def collect(self) -> Iterator[Metric]:
        jobs, left_out = self._analyzer.summaries(), Counter[str]()
        yield from diagnosis_metrics([(job, one) for job, diagnoses in jobs for one in diagnoses], left_out)
        yield from job_metrics(jobs, self._analyzer.rosters(), left_out)
        yield by_label("ccld_left_out", "What has no series of its own, since a limit was reached.", "kind", left_out)
        operations, dropped = self._totals.update([job for job, _ in jobs])
        yield CounterMetricFamily("ccld_operations", "Operations of all jobs' ranks.", operations)
        yield CounterMetricFamily("ccld_dropped_records", "Records overwritten before an agent read them.", dropped)
        yield from self._health()

    def _health(self) -> Iterator[Metric]:
        analyzer, service, load = self._analyzer, self._service, self._analyzer.load
        about = {"version": self._version, "page": analyzer.page_url.rstrip("/")}
        yield InfoMetricFamily("ccld_analyzer", "Its release, and its status page's address.", about)
        yield GaugeMetricFamily("ccld_agents", "Agents that are connected.", analyzer.agents)
        yield GaugeMetricFamily("ccld_busy_ratio", "The share of the last 2 s that the analyzer worked.", load.busy)
        yield GaugeMetricFamily("ccld_shedding", "1 while it is too busy to look for slowdowns.", load.shedding)
        yield GaugeMetricFamily(
            "ccld_review_age_seconds", "Time since all jobs were last reviewed.", time.monotonic() - service.reviewed_at
        )
        yield CounterMetricFamily("ccld_batches", "Batches received from agents.", analyzer.batches)
        yield CounterMetricFamily("ccld_received_bytes", "Bytes of those batches.", service.received_bytes)
        bounds, counts = [*map(str, LAG_BOUNDS_S), "+Inf"], itertools.accumulate(service.lags.counts)
        yield HistogramMetricFamily(
            "ccld_batch_lag_seconds",
            "How long a batch waited to be read.",
            list(zip(bounds, counts, strict=True)),
            service.lags.total_s,
        )
        yield by_label("ccld_refusals_total", "Agents' calls and batches refused.", "reason", service.refusals)


class _Totals:
    """Sums over all jobs, which do not fall when one is forgotten."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # two Prometheus servers may scrape at once
        self._counted: dict[tuple[str | None, int | None], tuple[int, int]] = {}
        self._sums, self._began_at = (0, 0), int(time.time())

    def update(self, jobs: Sequence[JobSummary]) -> tuple[int, int]:
        with self._lock:
            (operations, dropped), counted = self._sums, {}
            for job in jobs:
                key, now = (job.job, job.attempt), (job.operations, job.dropped_records)
                # What a job did before a restart of the analyzer would look like a burst.
                inherited = job.started_at is not None and job.started_at.timestamp() < self._began_at
                before = self._counted.get(key, now if inherited else (0, 0))
                counted[key] = after = max(now[0], before[0]), max(now[1], before[1])
                operations, dropped = operations + after[0] - before[0], dropped + after[1] - before[1]
            self._sums, self._counted = (operations, dropped), counted
            return self._sums
