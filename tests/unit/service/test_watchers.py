"""What each `ccld run` is sent, and when."""

import json

from ccld_analyzer.service.watchers import Watchers
from ccld_proto.runs import run_digest
from ccld_proto.v1 import telemetry_pb2 as wire
from support.analyzers import AnalyzerWithoutDatabase
from support.served import batch


def test_the_runs_of_one_job_share_one_report_and_hear_only_of_changes(monkeypatch):
    analyzer = AnalyzerWithoutDatabase()
    watchers, asked, verdicts = Watchers(analyzer), [], analyzer.verdicts
    monkeypatch.setattr(analyzer, "verdicts", lambda run: asked.append(run) or verdicts(run))
    runs = [watchers.open(wire.WatchRequest(run=f"job-{rank}")) for rank in range(50)]
    for woken in (True, False):
        asked.clear()
        analyzer.take(batch("job", size=50))
        analyzer.review()
        watchers.notify()
        assert len(asked) == 1 and {run.changed.is_set() for run in runs} == {woken}
        assert len({id(run.news.message) for run in runs}) == 1
        for run in runs:
            run.changed.clear()
    assert json.loads(wire.Verdicts.FromString(runs[0].news.message).report)["ranks_seen"] == 50


def test_a_run_that_has_reconnected_is_still_stopped_when_its_old_call_ends():
    analyzer = AnalyzerWithoutDatabase()
    watchers = Watchers(analyzer)
    for watcher, left in zip(
        [watchers.open(wire.WatchRequest(run="run", stop_on_hang=True)) for _ in range(2)],
        [{run_digest("run")}, set()],
        strict=True,
    ):
        watchers.close(watcher)
        assert analyzer.stopping_runs == left
