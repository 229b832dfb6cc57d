"""The webhook against a real HTTP server. Which events there are is tested with the database, in test_events.py."""

import base64
import contextlib
import logging
import threading

import pytest

from ccld_analyzer.actions import action_queue
from ccld_analyzer.actions.action_queue import ActionQueue
from ccld_analyzer.actions.webhook import Webhook
from ccld_analyzer.schema.events import Event
from ccld_analyzer.service.server import Server
from ccld_analyzer.store.store import Store
from support.lab import free_port, wait_for
from support.receiver import receiving
from support.scenes import a_diagnosis
from support.served import ANYWHERE, batch, get, stub


def event(kind, id="one"):
    return Event.of(kind, a_diagnosis(id=id))


def queue_for(url):
    return contextlib.closing(ActionQueue(Webhook(url)))


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(action_queue, "FIRST_WAIT_S", 0.01)
    monkeypatch.setattr(action_queue, "_CLOSE_WITHIN_S", 0)
    monkeypatch.setattr(action_queue._log, "filters", [])


def test_a_diagnosis_is_posted_until_it_is_taken_and_a_receiver_that_hangs_holds_nothing_up():
    released = threading.Event()
    with receiving(lambda _, tries: 503 if released.wait() and tries < 3 else 200) as (address, posts):
        hook = Webhook(f"http://me:p%40ss@{address}/hook?secret=1")
        with contextlib.closing(Server(ANYWHERE, ANYWHERE, Store("sqlite://"), actions=[hook])) as server:
            with stub(server) as analyzer:
                list(analyzer.Stream(iter([batch("llama"), batch("llama", crashed=1)])))
            wait_for(lambda: posts)
            assert "ccld_webhook_queue_length 1.0" in get(server, "/metrics").text
            released.set()
            wait_for(lambda: 'deliveries_total{outcome="delivered"} 1.0' in get(server, "/metrics").text)
            served = get(server, f"/v1/diagnoses/{posts[0].body['diagnosis']['id']}").json()
    assert [post.body for post in posts] == [posts[0].body] * 3
    assert (list(posts[0].body), posts[0].body["event"]) == (["event", "diagnosis"], "opened")
    assert posts[0].body["diagnosis"]["culprits"] == served["culprits"] != []
    assert len({post.headers["Idempotency-Key"] for post in posts}) == 1
    assert (posts[0].path, posts[0].headers["Authorization"]) == ("/hook?secret=1", "Basic bWU6cEBzcw==")


def test_posts_keep_their_order_across_an_outage_and_one_that_always_fails_holds_up_no_other(caplog):
    port = free_port()
    with queue_for(f"http://127.0.0.1:{port}/secret") as hook:
        for id, kind in [("bad", "opened"), ("good", "opened"), ("bad", "resolved"), ("good", "resolved")]:
            hook.post([event(kind, id)])
        wait_for(lambda: hook.retries >= 2)
        with receiving(lambda body, _: 500 if body["diagnosis"]["id"] == "bad" else 200, port) as (_, posts):
            wait_for(lambda: hook.outcomes["delivered"] == 2)
    told = [(post.body["diagnosis"]["id"], post.body["event"]) for post in posts]
    assert [one for one in told if one != ("bad", "opened")] == [("good", "opened"), ("good", "resolved")]
    assert "2 events have not reached" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize("status", [302, 400])
def test_a_refusal_or_a_redirect_is_told_of_and_not_tried_again(status, caplog):
    with receiving(lambda *_: status) as (address, posts), queue_for(f"http://{address}") as hook:
        hook.post([event("opened")])
        wait_for(lambda: hook.outcomes["refused"])
    assert len(posts) == 1 and f"refused by the webhook at {address} (HTTP status {status}" in caplog.text


@pytest.mark.parametrize("status", [401, 404, 500, 503])
def test_posts_of_all_diagnoses_come_in_order_after_a_receiver_was_down(status):
    events, up = [event(kind, id) for kind in ("opened", "resolved") for id in "abc"], threading.Event()
    failures = 3 if status == 503 else 9  # three rounds, of the first event or of each diagnosis's first

    def answer(_, tries):
        return status if up.wait() and tries <= failures else 200

    with receiving(answer) as (address, posts), queue_for(f"http://{address}") as hook:
        hook.post(events)
        up.set()
        wait_for(lambda: not hook.queued)
    assert [post.headers["Idempotency-Key"] for post in posts[failures:]] == [one.id for one in events]


def test_posts_that_are_too_many_or_too_old_are_dropped_and_counted(monkeypatch):
    monkeypatch.setattr(action_queue, "MAX_EVENTS", 2)
    with queue_for(f"http://127.0.0.1:{free_port()}") as hook:
        hook.post(events := [event("updated") for _ in range(3)])
        assert (len(hook.queued), hook.outcomes, hook.take_finished()) == (2, {"dropped": 1}, [events[0].id])
        monkeypatch.setattr(action_queue, "GIVE_UP_S", 0)
        wait_for(lambda: (len(hook.queued), hook.outcomes) == (0, {"dropped": 3}))


def test_a_proxy_is_used_except_for_loopback_and_the_url_is_never_logged(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    with receiving() as (proxy, proxied), receiving() as (address, direct):
        for name, value in {"http_proxy": proxy, "no_proxy": "", "all_proxy": f"socks5://{proxy}"}.items():
            monkeypatch.setenv(name, value)
        for host in ("hooks.invalid", address):
            Webhook(f"http://{host}/secret").apply(event("opened"))
    assert [post.path for post in proxied + direct] == ["http://hooks.invalid/secret", "/secret"]
    assert "secret" not in caplog.text


@pytest.mark.parametrize("password", ["a#b/c@d", "a%23b%2Fc%40d"])
def test_a_proxys_password_need_not_be_percent_encoded(password, monkeypatch):
    with receiving() as (proxy, proxied):
        monkeypatch.setenv("http_proxy", f"http://me:{password}@{proxy}")
        monkeypatch.setenv("no_proxy", "")
        Webhook("http://hooks.invalid").apply(event("opened"))
    assert proxied[0].headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:a#b/c@d').decode()}"
