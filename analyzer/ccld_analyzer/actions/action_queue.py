"""Delivers events to one action, oldest first, and retries those that fail.

Each queue has its own thread, so an action that hangs blocks neither the analyzer nor another action.
"""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ..peer_log import RateLimitFilter
from ..schema.events import Event
from .action import Action, EventFailed, Refused

_log = logging.getLogger("ccld.analyzer.actions")
_log.addFilter(RateLimitFilter())

FIRST_WAIT_S, _MAX_WAIT_S, GIVE_UP_S = 1.0, 10.0, 7 * 86_400.0
MAX_EVENTS, _MAX_BYTES = 65_536, 256 << 20
# How long the last deliveries may delay the analyzer's exit.
_CLOSE_WITHIN_S = 3.0
# Whatever the failure, an event blocks those of other diagnoses for no longer than this.
_MAX_BLOCKING_S = 300.0


@dataclass
class _Delivery:
    event: Event
    failing_since: float | None = None
    blocks_others: bool = True  # later events of the same diagnosis always wait, whatever this says


class ActionQueue:
    def __init__(self, action: Action) -> None:
        self._action = action
        self.outcomes: Counter[str] = Counter()
        self.retries = self._bytes = 0
        self.queued: dict[str, _Delivery] = {}  # by the event's id, oldest first
        self._finished: list[str] = []
        self._changed, self._closed, self._woken = threading.Condition(), False, False
        threading.Thread(target=self._deliver, name=f"ccld-{action.name}", daemon=True).start()

    def post(self, events: Iterable[Event], before: Iterable[str] = ()) -> None:
        """Add events to the end of the queue, but ahead of the events whose ids are in `before`."""
        with self._changed:
            for event in events:
                if event.id not in self.queued:
                    self.queued[event.id] = _Delivery(event)
                    self._bytes += len(event.body)
            for id in before:
                if id in self.queued:
                    self.queued[id] = self.queued.pop(id)
            while len(self.queued) > MAX_EVENTS or self._bytes > _MAX_BYTES:
                _log.warning("Too many events are waiting for %s, so the oldest are dropped.", self._action.label)
                self._finish(next(iter(self.queued)), "dropped")
            self._woken = True
            self._changed.notify_all()

    def take_finished(self) -> list[str]:
        """Return the ids of the events that have been delivered, refused or dropped since the last call."""
        with self._changed:
            finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self._woken = True
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: not self.queued, _CLOSE_WITHIN_S):
                message = "%d events have not reached %s. Those that are saved will be sent after the next start."
                _log.warning(message, len(self.queued), self._action.label)
            self._closed = True
            self._changed.notify_all()

    def _deliver(self) -> None:
        wait_s = 0.0
        while not self._closed:
            began = time.monotonic()
            failed = self._try_all()
            wait_s = min(2 * wait_s or FIRST_WAIT_S, _MAX_WAIT_S) if failed else 0.0
            # Pause for at least as long as the tries took, so that a failing destination is not kept busy.
            pause_s = max(wait_s * random.uniform(0.5, 1), time.monotonic() - began) if failed else None
            with self._changed:
                self._changed.wait_for(lambda: self._woken or self._closed, pause_s)

    def _try_all(self) -> bool:
        """Deliver the queued events in order, and return whether any must be tried again."""
        with self._changed:
            deliveries, self._woken = list(self.queued.values()), False
        failed: set[str] = set()
        for delivery in deliveries:
            event = delivery.event
            if self._closed or event.diagnosis in failed or event.id not in self.queued:
                continue
            if outcome := self._try(delivery):
                with self._changed:
                    self._finish(event.id, outcome)
                continue
            self.retries += 1
            failed.add(event.diagnosis)
            if delivery.blocks_others:
                break
        return bool(failed)

    def _finish(self, id: str, outcome: str) -> None:
        if delivery := self.queued.pop(id, None):
            self._bytes -= len(delivery.event.body)
            self._finished.append(id)
            self.outcomes[outcome] += 1
            self._changed.notify_all()

    def _try(self, delivery: _Delivery) -> str | None:
        """Apply the action to one event. Return the outcome, or None if the event must be tried again."""
        label = self._action.label
        try:
            self._action.apply(delivery.event)
            return "delivered"
        except Refused as error:
            _log.warning("An event was refused by %s (%s). It will not be sent again.", label, error)
            return "refused"
        except Exception as error:  # a bug in an action must not end its thread
            delivery.failing_since = delivery.failing_since or time.monotonic()
            failing_s = time.monotonic() - delivery.failing_since
            delivery.blocks_others = not isinstance(error, EventFailed) and failing_s < _MAX_BLOCKING_S
            if failing_s >= GIVE_UP_S:
                _log.warning("An event could not be sent to %s for a week (%s), and is dropped.", label, str(error))
                return "dropped"
            _log.warning("An event could not be sent to %s (%s). It will be tried again.", label, str(error))
            return None
