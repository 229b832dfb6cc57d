"""The analyzer's metrics about itself: its load, its agents and its database."""

from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from ..web.metrics.families import by_label
from .analyzer import Analyzer
from .grpc_service import GrpcService


class ServiceMetrics(Collector):
    def __init__(self, analyzer: Analyzer, service: GrpcService, page_url: str) -> None:
        self._analyzer, self._service = analyzer, service
        self._about = {"version": version("ccld"), "page": page_url.rstrip("/")}

    def collect(self) -> Iterator[Metric]:
        analyzer, service, load = self._analyzer, self._service, self._analyzer.load
        yield InfoMetricFamily("ccld_analyzer", "The analyzer's version and status page address.", self._about)
        yield GaugeMetricFamily("ccld_agents", "Agents that are connected.", len(analyzer.downlinks))
        yield GaugeMetricFamily("ccld_busy_ratio", "The share of the last 2 s that the analyzer was busy.", load.busy)
        yield GaugeMetricFamily("ccld_shedding", "1 while too busy to look for slowdowns.", load.shedding)
        yield GaugeMetricFamily("ccld_review_age_seconds", "Time since all jobs were reviewed.", service.review_age_s)
        yield GaugeMetricFamily("ccld_database_behind", "1 while the database fails or lags.", analyzer.records.behind)
        yield CounterMetricFamily("ccld_batches", "Batches received from agents.", analyzer.batches)
        yield CounterMetricFamily("ccld_received_bytes", "Bytes received from agents.", service.received_bytes)
        yield by_label("ccld_refusals_total", "Agents' calls and batches refused.", "reason", service.refusals)
