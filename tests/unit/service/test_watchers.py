"""What each `ccld run` is sent, and when."""

import json
import types

import pytest

from ccld_analyzer.service.watchers import Watchers
from ccld_proto.runs import run_digest
from ccld_proto.v1 import telemetry_pb2 as wire
from support import analyzers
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


def test_a_run_hears_at_once_of_a_new_place_in_the_code():
    analyzer = AnalyzerWithoutDatabase()
    watchers = Watchers(analyzer)
    run = watchers.open(wire.WatchRequest(run="j"))
    for frame in ("load (/src/train.py:5)", "read (/src/train.py:2)"):
        run.changed.clear()
        hung = analyzers.batch("j", "hung")
        hung.examinations.add(process=101, watched_ns=10**10, stack=[frame])
        analyzer.take(hung)
        analyzer.review()
        watchers.notify()
        (diagnosis,) = json.loads(wire.Verdicts.FromString(run.news.message).report)["diagnoses"]
        assert (run.changed.is_set(), diagnosis["where"][0]["frame"]) == (True, frame)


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


class Nodes:
    """A job of three ranks under `--on-hang stop`, as one of its nodes hears of it."""

    def __init__(self):
        self._clock = clock = types.SimpleNamespace(now=10_000.0, monotonic=lambda: clock.now, time=lambda: clock.now)
        self._analyzer = AnalyzerWithoutDatabase(clock)
        self._watchers = Watchers(self._analyzer)
        self._watcher = self._watchers.open(wire.WatchRequest(run="j", stop_on_hang=True))

    def must_stop(self, *batches):
        self._clock.now += 0.5
        for one in batches:
            self._analyzer.take(one)
        self._analyzer.review()
        self._watchers.notify()
        return self._watcher.news.stop

    def say_stopped(self, run="j"):
        self._watchers.close(self._watchers.open(wire.WatchRequest(run=run, once=True, stopped=True)))


@pytest.mark.parametrize("told_first", [True, False])
def test_a_stop_that_one_node_has_carried_out_stands_though_the_other_ranks_seem_to_move(told_first):
    nodes = Nodes()
    assert nodes.must_stop(analyzers.batch("j", "hung", quiet_s=400))
    if told_first:
        nodes.say_stopped()
    # Rank 1 was killed, which its agent has yet to say. The others' calls have just failed, so they are not quiet.
    assert nodes.must_stop(analyzers.batch("j", ranks=[0, 2], operations=5)) == told_first
    if not told_first:
        nodes.say_stopped()
    assert nodes.must_stop()
    assert nodes.must_stop(analyzers.batch("j", "dead", operations=5)) and nodes.must_stop()


def test_only_a_stop_that_was_ordered_can_be_made_final_and_only_by_the_jobs_own_run():
    nodes = Nodes()
    assert not nodes.must_stop(analyzers.batch("j", "hung"))
    nodes.say_stopped()
    assert not nodes.must_stop(analyzers.batch("j", "hung"))
    assert nodes.must_stop(analyzers.batch("j", "hung", quiet_s=400), analyzers.batch("other", first=200))
    nodes.say_stopped("other")
    assert not nodes.must_stop(analyzers.batch("j", operations=9))
