"""The analyzer's metrics about itself: its load, its agents, the database and the webhook."""

import itertools
import time
from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ..actions.webhook import Webhook
from ..store.records import Records
from ..web.metrics.families import by_label
from .analyzer import Analyzer
from .grpc_service import Service
from .lag import LAG_BOUNDS_S


class DeliveryMetrics(Collector):
    def __init__(self, records: Records, webhook: Webhook | None) -> None:
        self._records, self._webhook = records, webhook

    def collect(self) -> Iterator[Metric]:
        hook = self._webhook
        yield GaugeMetricFamily("ccld_database_behind", "1 while the database fails or lags.", self._records.behind)
        deliveries = CounterMetricFamily("ccld_webhook_deliveries", "Webhook posts, by outcome.", labels=["outcome"])
        for outcome in ("delivered", "refused", "dropped"):
            deliveries.add_metric([outcome], hook.outcomes[outcome] if hook else 0)
        yield deliveries
        yield CounterMetricFamily(
            "ccld_webhook_retries", "Failed webhook posts that were retried.", hook.retries if hook else 0
        )
        yield GaugeMetricFamily("ccld_webhook_queue_length", "Webhook posts not yet sent.", hook.queued if hook else 0)


class ServiceMetrics(Collector):
    def __init__(self, analyzer: Analyzer, service: Service) -> None:
        self._analyzer, self._service, self._version = analyzer, service, version("ccld")

    def collect(self) -> Iterator[Metric]:
        analyzer, service, load = self._analyzer, self._service, self._analyzer.load
        about = {"version": self._version, "page": analyzer.page_url.rstrip("/")}
        yield InfoMetricFamily("ccld_analyzer", "The analyzer's version and status page address.", about)
        yield GaugeMetricFamily("ccld_agents", "Agents that are connected.", analyzer.agents)
        yield GaugeMetricFamily("ccld_busy_ratio", "The share of the last 2 s that the analyzer was busy.", load.busy)
        yield GaugeMetricFamily("ccld_shedding", "1 while too busy to look for slowdowns.", load.shedding)
        yield GaugeMetricFamily(
            "ccld_review_age_seconds", "Time since all jobs were last reviewed.", time.monotonic() - service.reviewed_at
        )
        yield CounterMetricFamily("ccld_batches", "Batches received from agents.", analyzer.batches)
        yield CounterMetricFamily("ccld_received_bytes", "Bytes received from agents.", service.received_bytes)
        bounds, counts = [*map(str, LAG_BOUNDS_S), "+Inf"], itertools.accumulate(service.lags.counts)
        yield HistogramMetricFamily(
            "ccld_batch_lag_seconds",
            "How long a batch waited to be read.",
            list(zip(bounds, counts, strict=True)),
            service.lags.total_s,
        )
        yield by_label("ccld_refusals_total", "Agents' calls and batches refused.", "reason", service.refusals)
