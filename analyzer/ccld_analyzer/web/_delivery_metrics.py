"""Metrics of where diagnoses go: the database and the webhook."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..actions.webhook import Webhook
from ..store.records import Records


class DeliveryMetrics(Collector):
    def __init__(self, records: Records, webhook: Webhook | None) -> None:
        self._records, self._webhook = records, webhook

    def collect(self) -> Iterator[Metric]:
        hook = self._webhook
        yield GaugeMetricFamily("ccld_database_behind", "1 while the database fails or lags.", self._records.behind)
        deliveries = CounterMetricFamily("ccld_webhook_deliveries", "Posts, by how they ended.", labels=["outcome"])
        for outcome in ("delivered", "refused", "dropped"):
            deliveries.add_metric([outcome], hook.outcomes[outcome] if hook else 0)
        yield deliveries
        yield CounterMetricFamily("ccld_webhook_retries", "Failed tries to be repeated.", hook.retries if hook else 0)
        yield GaugeMetricFamily("ccld_webhook_queue_length", "Posts that wait.", hook.queued if hook else 0)
