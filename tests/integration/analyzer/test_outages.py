"""Analyzers whose database is away, hung, full or emptied."""

import concurrent.futures
import shutil
import subprocess
import sys
import threading

import pytest

from ccld_analyzer.actions.dispatcher import Dispatcher
from ccld_analyzer.service import main_loop
from ccld_analyzer.store import backlog, owners, store
from ccld_analyzer.store import database as _database
from ccld_analyzer.store.hosts import HostFilter
from ccld_analyzer.store.tables import metadata
from ccld_proto.runs import run_digest
from support.analyzers import away, batch, killed, warnings
from support.databases import sql
from support.lab import TIMEOUT_S, wait_for


def test_with_the_database_away_at_the_start_all_is_shown_and_then_saved_once(postgres_server, start, caplog):
    url = postgres_server.new_database()
    before = start(url).hear(batch("j", "dead", first=50), batch("j", "hung"), batch("k", "hung", first=300))
    sql(url, "UPDATE diagnoses SET id = 'k', body = (body::jsonb || '{\"id\"\\: \"k\"}')::json WHERE job = 'k'")
    hung = before.metrics()[0]
    postgres_server.kill()
    try:
        running = start(url).hear(batch("j", "hung"), batch("k", "hung", first=300), batch("short", "hung", first=200))
        running.hear(batch("short", "dead", first=200))
        running.clock.now += 1000  # by when it has forgotten the one that ended
        running.hear(batch("j", "hung"), batch("k", "hung", first=300), seconds=2)
        pages = [running.records.diagnoses({}, 2, None)]
        pages.append(running.records.diagnoses({}, 2, pages[0][1]))
        shown = {one.job: one.id for page, _ in pages for one in page}
        assert (sorted(shown), pages[1][1], shown["j"]) == (["j", "k", "short"], None, hung)
        assert running.analyzer.verdicts(run_digest("j"))[0].diagnoses[0].id == hung and hung in running.metrics()
    finally:
        postgres_server.start()
    running.hear(batch("j", "hung"), batch("k", "hung", first=300), seconds=2)
    assert before.jobs() == [("j", 0, "ended"), ("j", 1, "running"), ("k", 0, "running"), ("short", 0, "ended")]
    assert sorted((one.job, one.id) for one in before.diagnoses()) == sorted((shown | {"k": "k"}).items())
    assert before.verdicts()[0] == ("j", 1, "stalled", None)
    (warning,) = warnings(caplog)
    assert "Diagnosis goes on" in warning and "sesame" not in warning


def test_a_restart_without_the_database_or_the_culprits_agent_keeps_the_stored_verdict(sqlite, start):
    (stored,) = start(sqlite).hear(batch("j", "hung")).diagnoses()
    with away():
        second = start(sqlite).hear(batch("j", "hung", ranks=[0, 2], quiet_s=70), seconds=10)
        assert [(one.id, one.culprits) for one in second.diagnoses()] == [(stored.id, [])]
    assert second.hear(batch("j", "hung", ranks=[0, 2], quiet_s=70), seconds=3).diagnoses() == [stored]


@pytest.mark.parametrize(("order", "seen_to_end"), [((1, 0, 2), True), ((1, 0, 2), False), ((0, 2, 1), True)])
def test_a_restart_without_the_database_does_not_judge_a_dead_job_again(sqlite, start, order, seen_to_end):
    first = start(sqlite).hear(batch("j", "hung"), seconds=5)
    (stored,) = first.hear(killed("j", *order), seconds=3 * seen_to_end).diagnoses()
    with away():
        second = start(sqlite).hear(killed("j", *order), seconds=3)
        assert "exited" in [one.cause for one in second.diagnoses()]
    (kept,) = second.hear(killed("j", *order), seconds=3).diagnoses()
    assert (kept.id, kept.cause, kept.culprits, kept.resolution) == (stored.id, "stalled", stored.culprits, "job_ended")


def test_an_inherited_job_is_listed_once_if_the_database_fails_before_its_agents_are_back(sqlite, start, monkeypatch):
    with monkeypatch.context() as dead:
        dead.setattr(owners, "_started", lambda pid: "1")
        (shown,) = start(sqlite).hear(batch("j", "hung")).metrics()
    second = start(sqlite)
    with away():
        for ranks, state in (([0], "silent"), (range(3), "running")):
            second.hear(batch("j", "hung", ranks=ranks), seconds=2)
            assert (second.metrics(), second.jobs(), len(second.diagnoses())) == ([shown], [("j", 0, state)], 1)
        assert second.hear(batch("j", "dead")).after(1000).jobs() == [("j", 0, "ended")]


def test_a_database_that_hangs_holds_up_neither_verdicts_nor_lists_nor_the_end(postgres_server, start, monkeypatch):
    running = start(postgres_server.new_database()).hear(batch("j"))
    call, save = concurrent.futures.Future(), running.store.save

    def watched_save(changes):
        call.set_running_or_notify_cancel()
        try:
            return save(changes)
        except store.Outage as error:
            call.set_exception(error)
            raise

    with postgres_server.frozen(), monkeypatch.context() as hasty:
        hasty.setattr(running.store, "save", watched_save)
        hasty.setattr(store, "LISTS_WITHIN_S", 0.1)
        hasty.setattr(_database, "GIVE_UP_S", 1.5)
        assert not running.hear(batch("j", "hung"), save=False).flush(0.1) and not running.metrics()
        wait_for(lambda: running.flush(0.01) or call.running() or call.done())
        running.hear(batch("j", "hung"), seconds=3, save=False).analyzer.publisher.show()
        assert running.metrics() == [one.id for one in running.diagnoses()] != []
        assert isinstance(call.exception(TIMEOUT_S), store.Outage)  # it has hung up
    running.hear(batch("j", "hung"), seconds=3)
    assert [one.id for one in running.store.diagnoses({}, 9, None)[0]] == running.metrics()


def test_a_database_call_that_never_returns_does_not_block_the_exit(sqlite):
    script = f"""
import threading
from ccld_analyzer.service import main_loop, server
from ccld_analyzer.store.store import Store

main_loop.FLUSH_S = server.FLUSH_S = 0.1
Store.witnesses = Store.leave = lambda *_: threading.Event().wait()
server.Server(server.Address("127.0.0.1", 0), None, Store({sqlite!r})).close()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=TIMEOUT_S)
    assert ended.returncode == 0 and "not closed cleanly" in ended.stderr and "Traceback" not in ended.stderr


def test_a_slow_round_of_saving_writes_no_more_once_the_database_is_being_closed(sqlite, start, monkeypatch):
    running, leaving, saved = start(sqlite).hear(batch("j", "hung"), save=False), threading.Event(), threading.Event()
    claim = running.store.claim
    monkeypatch.setattr(running.store, "claim", lambda claims: leaving.wait(TIMEOUT_S) and claim(claims))
    monkeypatch.setattr(running.store, "save", lambda _: saved.set() or set())
    monkeypatch.setattr(running.store, "leave", lambda: leaving.set() or True)
    monkeypatch.setattr(main_loop, "FLUSH_S", 0.1)
    running._runner.run(main_loop.shut_down(running.analyzer, Dispatcher()))
    assert leaving.wait(TIMEOUT_S)
    running.flush(TIMEOUT_S)  # waits for the round, if it is still running
    assert not saved.is_set()


def test_the_ranks_of_an_attempt_that_was_never_numbered_are_not_shown_as_attempt_0s(sqlite, start, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", 0)
    start(sqlite).hear(batch("j")).hear(batch("j", "dead"))
    running = start(sqlite)
    with away():
        running.hear(batch("j", first=200)).after(4000).after(100)
    assert running.after(10).jobs() == [("j", 0, "ended")] and not running.analyzer.rosters()


def test_a_full_disk_hides_neither_the_past_nor_the_present(tmp_path, start, caplog):
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], capture_output=True)
    if mounted.returncode:
        pytest.skip("this user may not mount a tmpfs")
    try:
        url = f"sqlite:///{tmp_path}/ccld.db"
        start(url).hear(batch("past", "hung", first=50)).hear(batch("past", "dead", first=50))
        running = start(url)
        (tmp_path / "filling").write_bytes(bytes(shutil.disk_usage(tmp_path).free))
        shown = running.hear(batch("j", "hung"), seconds=8).diagnoses()
        assert [one.job for one in shown] == ["j", "past"] and running.metrics() == [shown[0].id]
        assert len(running.store.diagnoses({}, 9, None)[0]) == 1
        (tmp_path / "filling").unlink()
        running.hear(batch("j", "hung"), seconds=2)
        assert [one.id for one in running.store.diagnoses({}, 9, None)[0]] == [one.id for one in shown]
        (warning,) = warnings(caplog)
        assert "full" in warning
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_database_that_was_emptied_gets_the_running_jobs_again(database, start):
    running = start(database).hear(batch("j", "hung"))
    for table in ("alembic_version", *metadata.tables):
        sql(database, f"DROP TABLE {table}")
    running.hear(batch("j", "hung"), seconds=6)
    assert sql(database, "SELECT id FROM diagnoses") == [tuple(running.metrics())]


def test_a_name_that_the_database_cannot_take_blocks_no_other(postgres_server, start, caplog):
    running = start(postgres_server.new_database("ENCODING 'LATIN1' TEMPLATE template0"))
    running.hear(batch("\N{SNOWMAN}", "hung"), batch("j", "hung", first=200), seconds=4)
    assert running.verdicts() == [("j", 0, "stalled", None)] and len(running.metrics()) == 2
    (warning,) = warnings(caplog)
    assert "refuses" in warning


def test_a_database_that_can_only_be_read_hides_no_convicted_host_and_no_job_that_has_just_ended(start):
    running = start("sqlite://").hear(batch("j"))
    with away():
        running.hear(batch("j", "hung"), batch("new", "hung", first=200), seconds=3)
        (host,), _ = running.records.hosts(HostFilter(), 9, None)
        assert (running.records.behind, host.host, host.jobs, host.open) == (True, "node", 2, 2)
        running.hear(batch("new", "dead", first=200))
        running.after(5).hear(batch("j", "dead"))
        assert [job.job for job in running.records.jobs({"state": "ended"}, 9, None)[0]] == ["j", "new"]
    (host,), _ = running.after(2).records.hosts(HostFilter(), 9, None)
    assert (running.records.behind, host.convictions, host.open) == (False, 2, 0)


def test_what_waits_for_the_database_is_bounded_and_diagnoses_are_the_last_to_go(start, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "MAX_BYTES", 40_000)
    running = start("sqlite://").hear(batch("hung", "hung"), save=False)
    others = [batch(f"job-{n}", "dead", first=200 + 3 * n) for n in range(30)]
    running.hear(batch("hung", "dead"), *others, save=False)
    running.clock.now += 1000
    running.hear()
    assert 1 < len(running.jobs()) < 10 and running.verdicts() == [("hung", 0, "stalled", "job_ended")]
    (warning,) = warnings(caplog)
    assert "lost" in warning
