"""The dispatcher, with two actions that are made up here."""

import contextlib
import hashlib
import threading

import pytest

from ccld_analyzer.actions import action_queue
from ccld_analyzer.actions.dispatcher import Dispatcher
from ccld_analyzer.actions.webhook import Webhook
from ccld_analyzer.schema.events import Event
from support.lab import wait_for
from support.scenes import a_diagnosis


class Recording:
    """An action that notes each diagnosis's id, after calling `before`."""

    def __init__(self, name, before=lambda: None):
        self.name = self.label = self.destination = name
        self.applied, self._before = [], before

    def apply(self, event):
        self._before()
        self.applied.append(event.parse_diagnosis().id)


@pytest.mark.parametrize("fault", ["hangs", "raises"])
def test_an_action_that_fails_blocks_no_other_and_events_stay_stored_until_both_have_them(fault, monkeypatch):
    monkeypatch.setattr(action_queue, "FIRST_WAIT_S", 0.01)
    fixed, events = threading.Event(), [Event.of("opened", a_diagnosis(id=id)) for id in "ab"]
    broken, healthy = (
        Recording("pager", fixed.wait if fault == "hangs" else lambda: 1 / fixed.is_set()),
        Recording("log"),
    )
    with contextlib.closing(Dispatcher([broken, healthy])) as dispatcher:

        def metrics():
            return {(one.name, *one.labels.values()): one.value for it in dispatcher.collect() for one in it.samples}

        dispatcher.post(events)
        wait_for(lambda: metrics()["ccld_log_deliveries_total", "delivered"] == 2)
        assert (healthy.applied, broken.applied, dispatcher.take_finished()) == (["a", "b"], [], [])
        assert metrics()[("ccld_pager_queue_length",)] == 2
        fixed.set()
        wait_for(lambda: metrics()["ccld_pager_deliveries_total", "delivered"] == 2)
        assert (broken.applied, dispatcher.take_finished()) == (["a", "b"], [event.id for event in events])


def test_a_webhooks_stored_events_are_found_by_the_hash_of_its_url():
    with contextlib.closing(Dispatcher([Webhook(url := "http://127.0.0.1/hook")])) as dispatcher:
        assert (dispatcher.receiver, Dispatcher().receiver) == (hashlib.sha256(url.encode()).hexdigest(), None)
