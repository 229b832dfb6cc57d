"""What analyzers save, keep and take up again, alone or sharing a database."""

import gc
import types
import weakref

import pytest
import sqlalchemy

from ccld_analyzer.ingest import limits
from ccld_analyzer.service import analyzer
from ccld_analyzer.store import owners
from ccld_proto.runs import run_digest
from support.analyzers import age, batch
from support.batches import change_rank
from support.databases import load_released, sql

DAY_S = 86_400


def test_a_diagnosis_is_shown_only_once_it_is_saved_and_a_restart_that_hears_bit_by_bit_adds_none(database, start):
    first = start(database).hear(batch("j", "hung"), save=False)
    assert not first.metrics() and not first.analyzer.verdicts(run_digest("j"))[0].diagnoses
    (shown,) = first.hear().metrics()

    second = start(database).hear(batch("j", "hung", ranks=[2]), seconds=5)
    second.hear(batch("j", "hung", ranks=[0, 2]), seconds=12)  # the culprit's agent is the last to come back
    assert (second.metrics(), second.verdicts()) == ([shown], [("j", 0, "stalled", None)])
    second.hear(batch("j", "hung")).hear(batch("j", operations=9))
    assert (second.jobs(), second.verdicts()) == ([("j", 0, "running")], [("j", 0, "stalled", "recovered")])
    assert second.diagnoses()[0].id == shown


def test_each_event_is_announced_once_it_is_saved_and_once_only_across_restarts(sqlite, start):
    first = start(sqlite).hear(batch("j", "hung"), save=False)
    assert not first.events
    assert first.hear(batch("j", "hung"), seconds=8).events == [("opened", "warning")]
    second = start(sqlite).hear(batch("j", "hung"), seconds=8)
    assert not second.events
    second.hear(batch("j", "hung", quiet_s=400), seconds=2).hear(batch("j", operations=9), seconds=2)
    assert second.events == [("updated", "critical"), ("resolved", "critical")]
    assert second.hear(batch("k", "hung", first=200)).events[2:] == [("opened", "warning")]

    third = start(sqlite).hear(batch("j", operations=9), seconds=2)  # and k is never heard again
    age(sqlite, 4000)
    assert third.after(100).after(10).events == [("resolved", "warning")]


def test_an_analyzer_with_no_past_waits_for_the_whole_of_a_hung_job_and_comes_to_the_same_id(start):
    (shown,) = start("sqlite://").hear(batch("j", "dead", first=50), batch("j", "hung")).metrics()
    fresh = start("sqlite://").hear(batch("j", "hung", ranks=[2]), seconds=6)
    assert not fresh.hear(batch("j", "hung", ranks=[0, 2]), seconds=6).diagnoses()
    assert fresh.hear(batch("j", "hung")).metrics() == [shown]
    # Ranks that never come are missed in the end.
    partial = start("sqlite://").hear(batch("j", "hung", ranks=[2]), seconds=10)
    assert partial.verdicts() == [("j", 0, "telemetry_missing", None)]


def test_a_restart_does_not_take_a_jobs_usual_wait_for_a_stall(database, start):
    first = start(database)
    for step in range(4):
        first.hear(batch("j", "hung", operations=step), seconds=4)
    (learning,) = first.diagnoses()  # its very first wait
    first.hear(batch("j", operations=8)).hear(batch("j", operations=9))
    second = start(database).hear(batch("j", "hung", operations=9), seconds=3)
    assert [one.id for one in second.diagnoses()] == [learning.id] and not second.metrics()
    assert second.hear(batch("j", "hung", operations=9, quiet_s=35)).metrics()


def test_a_restart_neither_doubles_a_job_that_was_starting_nor_reopens_one_that_has_ended(database, start):
    first = start(database).hear(batch("starting", ranks=[0]), batch("done", "hung", first=200))
    before = first.hear(batch("starting", ranks=[0]), batch("done", "dead", first=200)).diagnoses()
    second = start(database).hear(batch("starting", ranks=[1, 2]), batch("done", "dead", ranks=[1], first=200))
    second.hear(batch("starting"), batch("done", "dead", first=200), seconds=10)
    assert second.jobs() == [("done", 0, "ended"), ("starting", 0, "running")]
    assert second.diagnoses() == before != []


def test_analyzers_keep_to_their_own_jobs_and_a_job_follows_its_agents(database, start):
    one, other = start(database), start(database)
    one.hear(batch("j", "hung"))
    other.hear(batch("j", "hung", first=200))
    third = start(database).after(70).after(10)
    for running in (one, other, third):
        assert running.jobs() == [("j", 0, "running"), ("j", 1, "running")]
        assert running.verdicts() == [("j", 0, "stalled", None), ("j", 1, "stalled", None)]
    assert len({*one.metrics(), *other.metrics()}) == 2 and not third.metrics()

    third.hear(batch("j", "hung"), seconds=2)
    assert third.metrics() == one.metrics()
    one.hear(seconds=10)  # it hears nothing, which is no longer its business
    assert not one.analyzer.summaries() and one.jobs()[0] == ("j", 0, "running") and len(one.diagnoses()) == 2


def test_the_jobs_of_an_analyzer_that_never_returns_fall_silent_end_and_are_deleted(database, start):
    (shown,) = start(database).hear(batch("j", "hung")).metrics()
    other = start(database)
    age(database, 2 * 3600)
    assert other.after(10).jobs() == [("j", 0, "running")]  # the database may have been away for both
    assert (other.after(60).jobs(), other.verdicts()) == ([("j", 0, "ended")], [("j", 0, "stalled", "job_ended")])
    # It had only been taken for ended.
    assert start(database).hear(batch("j", "hung"), seconds=2).metrics() == [shown]
    assert other.jobs() == [("j", 0, "running")]
    age(database, 100)
    assert other.after(10).jobs() == [("j", 0, "silent")]
    age(database, 40 * DAY_S)
    other.after(10)
    age(database, 29 * DAY_S)
    assert other.after(10).jobs() == [("j", 0, "ended")]
    age(database, 2 * DAY_S)
    other.after(10)
    assert [sql(database, f"SELECT * FROM {table}") for table in ("jobs", "processes", "diagnoses")] == [[]] * 3


def test_a_restarted_analyzer_shows_what_it_left_before_any_agent_is_back(database, start, monkeypatch):
    with monkeypatch.context() as dead:
        dead.setattr(owners, "_started", lambda pid: "1")  # an earlier process with this pid
        (shown,) = start(database).hear(batch("j", "hung")).metrics()
    second = start(database)
    assert (second.metrics(), second.jobs()) == ([shown], [("j", 0, "silent")])
    assert (second.hear(batch("j", "hung")).metrics(), second.jobs()) == ([shown], [("j", 0, "running")])


def test_a_released_databases_old_jobs_stay_and_its_hang_goes_on_under_its_id(database, start):
    load_released(database)
    running = start(database, keep_days=1).after(70)
    assert running.jobs() == [("llama-7b", 0, "ended"), ("llama-7b", 1, "silent")]
    ids = [one.id for one in running.diagnoses()]
    running.hear(batch("llama-7b", "hung", ranks=range(2), size=2, first=2**63 + 10), seconds=2)
    assert running.jobs() == [("llama-7b", 0, "ended"), ("llama-7b", 1, "running")]
    assert [one.id for one in running.diagnoses()] == ids and running.metrics() == ids[:1]


def test_an_agent_that_is_down_across_a_restart_is_missed_once_and_until_it_is_back(sqlite, start):
    start(sqlite).hear(batch("j"))
    second = start(sqlite).hear(batch("j", ranks=[0, 1]), seconds=7)
    assert not second.after(5).hear(batch("j", ranks=[0, 1])).diagnoses()  # it was itself stopped
    (missed,) = second.hear(batch("j", ranks=[0, 1]), seconds=4).diagnoses()
    assert (missed.cause, missed.culprits, missed.suspects) == ("telemetry_missing", [], [])
    assert "rank 2 " in missed.summary
    third = start(sqlite).hear(batch("j", ranks=[0, 1], operations=9), seconds=10)
    assert third.diagnoses() == [missed]
    assert third.hear(batch("j", operations=9), seconds=3).verdicts() == [("j", 0, "telemetry_missing", "recovered")]


def test_ranks_that_may_have_ended_long_before_a_restart_are_not_missed(sqlite, start):
    start(sqlite).hear(batch("j"), batch("k", first=200))
    last = batch("j", ranks=[0])
    change_rank(last, 0, quiet_ns=700 * 10**9)
    assert not start(sqlite).hear(last, batch("k", "dead", ranks=[0], first=200), seconds=10).diagnoses()


def test_counters_are_written_every_few_seconds_and_processes_only_when_they_change(start):
    running, written = start("sqlite://").hear(batch("j"), seconds=2), []
    engine = running.store._database._engine
    sqlalchemy.event.listen(engine, "before_cursor_execute", lambda *given: written.append(given[2]))
    for operations in range(5, 17):
        running.hear(batch("j", operations=operations))
    assert [text.split()[1] for text in written if "body=" in text or "by_rank" in text or "INSERT" in text] == [
        "jobs"
    ] * 4
    assert running.hear(batch("j", "dead", operations=20)).records.jobs({}, 1, None)[0][0].operations == 60


def test_an_ended_job_gives_up_its_ranks_then_its_place_and_keeps_no_live_one_out(start, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ATTEMPTS", 1)
    running = start("sqlite://").hear(batch("j", "hung")).hear(batch("j", "dead"))
    (attempt,) = running.analyzer.attempts
    whole = attempt.job
    running.hear(batch("live", first=200)).hear(batch("live", "dead", first=200)).after(60).hear(batch("j", "dead"))
    gc.collect()
    assert not [holder for holder in gc.get_referrers(whole) if not isinstance(holder, types.FrameType)]
    assert running.analyzer.verdicts(run_digest("j"))[0].diagnoses[0].resolution == "job_ended"
    attempt = weakref.ref(attempt)
    running.after(900)
    gc.collect()
    assert attempt() is None and not running.analyzer.summaries()
    running.hear(batch("j", "dead"), batch("j", first=300), seconds=2)
    assert running.jobs() == [("j", 0, "ended"), ("j", 1, "running"), ("live", 0, "ended")]


@pytest.mark.parametrize(("most_ranks", "kept"), [(3, [("j", 0)]), (2, [])])
def test_the_ranks_of_a_job_that_lost_a_host_are_kept_as_long_as_any(start, monkeypatch, most_ranks, kept):
    monkeypatch.setattr(analyzer, "_MAX_ENDED_RANKS", most_ranks)
    running = start("sqlite://").hear(batch("j")).after(4000).after(100)
    assert running.jobs() == [("j", 0, "ended")] and not running.analyzer.followed
    assert list(running.after(700).analyzer.rosters()) == kept
    assert not running.after(200).analyzer.rosters()


def test_a_stop_is_withdrawn_when_the_job_moves_again_but_not_when_another_node_has_killed_its_ranks(start):
    running = start("sqlite://")
    running.analyzer.stopping_runs.add(run_digest("j"))

    def stops(*batches):
        return running.hear(*batches).analyzer.verdicts(run_digest("j"))[1]

    assert stops(batch("j", "hung", quiet_s=400))
    assert not stops(batch("j", operations=9))
    assert stops(batch("j", "hung", operations=9, quiet_s=400))
    assert stops(batch("j", "dead", ranks=[0, 2], operations=9))
    assert stops(batch("j", "dead", operations=9))


def test_a_critical_hang_stays_so_when_analyzer_and_agents_restart_and_time_the_wait_afresh(sqlite, start):
    start(sqlite).hear(batch("j", "hung", quiet_s=400), seconds=2)
    second = start(sqlite).hear(batch("j", "hung"), seconds=8)
    assert [one.severity for one in second.diagnoses()] == ["critical"] and not second.events


def test_a_rank_that_is_never_heard_is_missed_though_no_analyzer_lives_for_long(sqlite, start):
    lives = [start(sqlite).hear(batch("j", "hung", ranks=[0, 2]), seconds=4).verdicts() for _ in range(4)]
    assert (lives[0], lives[-1]) == ([], [("j", 0, "telemetry_missing", None)])
