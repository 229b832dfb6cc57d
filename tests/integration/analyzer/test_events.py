"""Which analyzer posts a stored event, and when."""

import pytest

from ccld_analyzer.store import owners, rows, stored_events
from ccld_analyzer.store.errors import Outage
from support.analyzers import age, away, batch
from support.databases import sql

OPENED, RESOLVED = ("opened", "warning"), ("resolved", "critical")


def with_receiver_down(running):
    running.hook.down = True
    return running


def lapse(url, seconds=60):
    sql(url, f"UPDATE senders SET renewed_at = renewed_at - {seconds}")


def test_a_diagnosis_and_its_event_are_stored_together_or_not_at_all(database, start):
    def fail(*_):
        raise Outage("it is full")

    running = with_receiver_down(start(database))
    for module, name in ((stored_events, "add"), (rows, "save_diagnosis")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, name, fail)
            running.hear(batch("j", "hung"), seconds=2)
        assert sql(database, "SELECT id FROM diagnoses") == sql(database, "SELECT id FROM events") == []
    assert running.events == [OPENED]  # though the database has failed
    running.hear(batch("j", "hung"), seconds=2)
    assert sql(database, "SELECT id, diagnosis FROM events") == [one[:2] for one in running.hook.posted]
    running.hook.down = False
    assert running.hear(batch("j", "hung")).events == [OPENED] and not sql(database, "SELECT id FROM events")


def test_waiting_events_pass_to_one_analyzer_with_the_same_url_once_their_sender_has_gone(database, start):
    first = with_receiver_down(start(database)).hear(batch("j", "hung")).hear(batch("k", "hung", first=200))
    first.hear(batch("j", "dead"), batch("k", "dead", first=200))
    others = [start(database, receiver=receiver) for receiver in (None, "elsewhere", "hook", "hook")]
    assert not any(other.after(10).hook.posted for other in others[1:])
    lapse(database)
    for other in others:
        other.after(10)
    assert [other.hook.posted for other in others[1:]] == [[], first.hook.posted, []]
    assert len(first.events) == 4 and not sql(database, "SELECT id FROM events WHERE sender IS NULL")


def test_a_job_takes_its_waiting_events_along_and_they_come_before_newer_ones(database, start):
    first = with_receiver_down(start(database)).hear(batch("j", "hung"))
    second = with_receiver_down(start(database))
    with away():
        second.hear(batch("j", "hung", quiet_s=400), seconds=2)
    second.hear(batch("j", "hung", quiet_s=400), seconds=2).hear(batch("j", operations=9))
    assert second.events == [OPENED, ("opened", "critical"), ("updated", "critical"), RESOLVED]
    assert second.hook.posted[0] == first.hook.posted[0]


def test_an_analyzer_that_restarts_with_a_corrected_url_posts_what_waited(sqlite, start, monkeypatch):
    with monkeypatch.context() as dead:
        dead.setattr(owners, "_started", lambda pid: "1")  # an earlier process with this pid
        first = with_receiver_down(start(sqlite, receiver="mistyped")).hear(batch("j", "hung"))
    assert start(sqlite).hook.posted == first.hook.posted != []


def test_a_diagnosis_that_an_analyzer_with_no_webhook_resolves_is_posted_by_one_that_has(database, start):
    first = start(database).hear(batch("j", "hung", quiet_s=400), seconds=2)
    age(database, 4000)
    assert start(database, receiver=None).after(70).verdicts() == [("j", 0, "stalled", "job_ended")]
    assert start(database).hear().events == [RESOLVED]
    # Its first analyzer had only been frozen.
    assert first.hear(batch("j", "hung", quiet_s=400), seconds=3).events == [("opened", "critical")] * 2


def test_an_analyzer_that_has_lost_a_job_to_another_posts_nothing_of_it(sqlite, start):
    first = start(sqlite).hear(batch("j"))
    start(sqlite).hear(batch("j"))
    assert not first.hear(batch("j", "hung")).events and not sql(sqlite, "SELECT id FROM events")
    assert first.hear(batch("j", "hung"), seconds=2).events == [OPENED]  # its agents are back


def test_an_id_that_was_posted_without_the_database_is_closed_when_the_stored_one_returns(sqlite, start):
    (shown,) = start(sqlite).hear(batch("j", "hung"), seconds=2).metrics()
    sql(sqlite, f"UPDATE diagnoses SET id = 'stored', body = replace(body, '{shown}', 'stored')")
    with away():
        second = start(sqlite).hear(batch("j", "hung"), seconds=2)
    told = [(one["event"], one["diagnosis"]) for one in second.hear(batch("j", "hung"), seconds=2).hook.bodies()]
    assert [(event, one["id"], one["resolution"]) for event, one in told] == [
        ("opened", shown, None),
        ("resolved", shown, "superseded"),
    ]


@pytest.mark.parametrize(
    ("later", "last"), [({"operations": 9}, RESOLVED), ({"state": "hung"}, ("updated", "critical"))]
)
def test_a_stored_event_that_comes_late_is_not_the_last_word(sqlite, start, later, last):
    first = with_receiver_down(start(sqlite)).hear(batch("j", "hung"), seconds=2)
    first.store.leave()
    with away():
        second = start(sqlite).hear(batch("j", "hung", quiet_s=400), seconds=2)
        second.hear(batch("j", quiet_s=400, **later), seconds=2)
    from_memory = second.events
    second.hear(batch("j", quiet_s=400, **later), seconds=8)
    assert from_memory and second.events == [*from_memory, OPENED, last]
    assert len({event.id for event in second.hook.posted}) == len(second.events)  # a receiver may drop repeats


def test_events_that_another_url_left_behind_are_not_the_last_word(sqlite, start):
    with_receiver_down(start(sqlite, receiver="elsewhere")).hear(batch("j", "hung"), seconds=2)
    second = start(sqlite).hear(batch("j", "hung", quiet_s=400), seconds=2).hear(batch("j", operations=9), seconds=2)
    assert second.events[-1] == RESOLVED
    lapse(sqlite, 4000)
    assert second.hear(batch("j", operations=9), seconds=8).events[-2:] == [OPENED, RESOLVED]
