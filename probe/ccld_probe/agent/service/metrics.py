"""The agent's own Prometheus metrics."""

import time
from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from ..inspection.examination import stack_samples
from ..tally import Tally

_COUNTERS = {
    "streams": "Streams that an analyzer has accepted.",
    "batches": "Batches sent.",
    "skipped_reports": "Reports skipped because the previous one was still unsent.",
    "records": "Records read from rings.",
    "dropped_records": "Records overwritten before they were read.",
}


class Metrics(Collector):
    def __init__(self, tally: Tally, host: str) -> None:
        self._tally = tally
        self._about = {"host": host.encode(errors="replace").decode(), "version": version("ccld")}
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.app = make_wsgi_app(registry, disable_compression=True)

    def collect(self) -> Iterator[Metric]:
        tally = self._tally
        yield InfoMetricFamily("ccld_agent", "This host's name in diagnoses, and the agent's version.", self._about)
        yield GaugeMetricFamily("ccld_agent_connected", "1 while connected to an analyzer.", tally.connected)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"ccld_agent_{name}", meaning, getattr(tally, name))
        yield SummaryMetricFamily(
            "ccld_agent_read_duration_seconds", "Time taken to read all rings.", tally.reads, tally.read_s
        )
        yield GaugeMetricFamily(
            "ccld_agent_read_age_seconds", "Time since all rings were last read.", time.monotonic() - tally.read_at
        )
        rings = GaugeMetricFamily("ccld_agent_rings", "Rings in the agent's directory.", labels=["state"])
        for state, count in (("live", tally.live_rings), ("dead", tally.dead_rings), ("refused", tally.refused_rings)):
            rings.add_metric([state], count)
        yield rings
        up = GaugeMetricFamily("ccld_agent_collector_up", "1 if the last poll succeeded.", labels=["collector"])
        for name, works in tally.collectors.items():
            up.add_metric([name], works)
        yield up
        stacks = CounterMetricFamily("ccld_agent_stacks", "Attempts to take a rank's stack.", labels=["outcome"])
        for outcome, count in stack_samples.items():
            stacks.add_metric([outcome], count)
        yield stacks
