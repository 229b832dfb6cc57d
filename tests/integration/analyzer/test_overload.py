"""An analyzer that cannot keep up sheds detail, says so, and blames nobody for its own lag."""

import threading
import time
from types import SimpleNamespace

from ccld.simulation.cluster.faults import Injection
from ccld.simulation.cluster.state import Cluster
from ccld.simulation.telemetry.agents import Agents
from ccld_analyzer.schema.verdicts import Verdict
from ccld_analyzer.service import load as _load
from ccld_analyzer.service.analyzer import Analyzer
from ccld_analyzer.service.load import SHEDDING
from ccld_proto.v1 import telemetry_pb2 as wire
from support import served
from support.analyzers import AnalyzerWithoutDatabase
from support.lab import verdict, wait_for


class Strained:
    """By a made-up clock, on which the analyzer is idle for as long as it is told."""

    def __init__(self, injection):
        self.now, self._idle_s = 0.0, 0.0
        self._agents = Agents(Cluster(24, 0, injection))
        clock = SimpleNamespace(monotonic=lambda: 1000 + self.now, time=lambda: 1e9 + self.now)
        self.analyzer = AnalyzerWithoutDatabase(clock)
        for host in self._agents.hosts:
            self._agents.receive(host, wire.Request())

    def run(self, seconds, busy=0.1, unread=()):
        for _ in range(seconds):
            self.now, self._idle_s = self.now + 1, self._idle_s + 1 - busy
            for _, batches in self._agents.batches(self.now, unread):
                for batch in batches:
                    self.analyzer.take(batch)
            self.analyzer.load.note(self.now, self._idle_s)
            self.analyzer.review()
        ((self.summary, diagnoses),) = self.analyzer.summaries()
        return [(one.cause, [rank.rank for rank in one.culprits], one.state) for one in diagnoses]


def test_a_stream_that_it_does_not_get_to_is_no_lost_host_until_it_has_time_again():
    strained = Strained(Injection(Verdict.STALLED, 20, after_s=3))
    strained.run(2)
    assert strained.run(15, busy=1, unread={2}) == []
    assert strained.run(6, unread={2}) == [("host", [], "open")]


def test_while_it_sheds_a_slowdown_stays_open_and_afterwards_keeps_its_diagnosis():
    strained, named = (
        Strained(Injection(Verdict.STRAGGLER, 5, after_s=3)),
        [("straggler", [5], "open")],
    )
    assert strained.run(14) == named
    assert strained.run(15, busy=1) == named and strained.summary.blind_spots == [SHEDDING]
    assert strained.run(45) == named and strained.summary.blind_spots == []


def test_a_bug_in_the_heat_map_is_logged_once_and_costs_no_verdict(monkeypatch, caplog):
    monkeypatch.setattr("ccld_analyzer.monitor.views.roster.recent_ratios", lambda job, now: 1 / 0)
    strained = Strained(Injection(Verdict.STALLED, 20, after_s=3))
    assert strained.run(14) == [("stalled", [20], "open")]
    assert caplog.text.count("report this as a bug") == 1


def test_a_flooded_analyzer_says_so_everywhere_and_still_names_a_culprit(monkeypatch, caplog):
    for name, seconds in (("_LAGGING_S", 0.4), ("_OVERLOADED_S", 0.8), ("_FIRST_RELIEF_S", 0.5)):
        monkeypatch.setattr(_load, name, seconds)
    flooding, take = threading.Event(), Analyzer.take
    # As a large batch would, but with no use of a core.
    monkeypatch.setattr(Analyzer, "take", lambda *given: (time.sleep(0.2 * flooding.is_set()), take(*given))[-1])
    flooding.set()
    with served.serving() as server, served.stub(server) as stub, served.streaming(stub) as (send, requests):
        flood = stub.Stream(wire.Batch() for _ in iter(flooding.is_set, False))
        send(served.batch("job"))
        assert any(request.shedding for request in requests)
        send(served.batch("job", crashed=1))
        (found,) = wait_for(lambda: served.get(server, "/v1/diagnoses").json()["diagnoses"])
        assert verdict(found) == ("not_entered/exited", [1], [])
        wait_for(lambda: SHEDDING in served.get(server, "/v1/jobs").json()["jobs"][0]["blind_spots"])
        assert "ccld_shedding 1.0" in served.get(server, "/metrics").text and SHEDDING in caplog.text
        flooding.clear()
        flood.cancel()
        assert any(not request.shedding for request in requests)
