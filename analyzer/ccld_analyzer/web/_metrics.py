"""Prometheus metrics, worked out at each scrape from what the analyzer holds."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .._analyzer import Analyzer


class Metrics(Collector):
    def __init__(self, analyzer: Analyzer) -> None:
        self._analyzer = analyzer

    def collect(self) -> Iterator[Metric]:
        # Sets and sums, since two jobs can share a name and Prometheus refuses a repeated series.
        culprits: set[tuple[str, ...]] = set()
        open_diagnoses: set[tuple[str, ...]] = set()
        states = Counter(dict.fromkeys(("running", "silent"), 0))
        for job, diagnoses in self._analyzer.summaries():
            name = job.name or job.job or ""
            if job.state is not None and job.state in states:
                states[job.state] += 1
            for diagnosis in diagnoses:
                if diagnosis.state == "open":
                    verdict = diagnosis.kind, diagnosis.cause
                    open_diagnoses.add((name, diagnosis.id, *verdict, diagnosis.severity))
                    culprits.update((name, str(rank.rank), rank.host or "", *verdict) for rank in diagnosis.culprits)
        yield _gauge(
            "ccld_culprit",
            "1 for each culprit of an open diagnosis.",
            ["job_name", "rank", "host", "class", "cause"],
            dict.fromkeys(culprits, 1),
        )
        yield _gauge(
            "ccld_diagnosis_open",
            "1 for each open diagnosis.",
            ["job_name", "id", "class", "cause", "severity"],
            dict.fromkeys(open_diagnoses, 1),
        )
        by_state: dict[tuple[str, ...], int] = {(state,): count for state, count in states.items()}
        yield _gauge("ccld_jobs", "Attempts that have not ended.", ["state"], by_state)
        yield GaugeMetricFamily("ccld_agents", "Agents that are connected.", self._analyzer.agents)
        yield CounterMetricFamily("ccld_batches", "Batches received from agents.", self._analyzer.batches)


def _gauge(name: str, meaning: str, labels: list[str], series: dict[tuple[str, ...], int]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=labels)
    for values, value in sorted(series.items()):
        gauge.add_metric(values, value)
    return gauge
