"""Keeps the actions' queues and the database's table of events in step. Only the analyzer's thread may use it.

An event is delivered once it is stored with its diagnosis. During a database outage it is delivered at once, and
stored later if it is still undelivered.
"""

from collections.abc import Collection, Iterable
from typing import Protocol

from ..schema.events import Change, Event


class EventQueue(Protocol):
    """The queue from which events are delivered: `actions.dispatcher.Dispatcher`."""

    receiver: str | None  # identifies where events go; None if there is no action

    def post(self, events: list[Event], before: Collection[str] = ()) -> None: ...
    def take_finished(self) -> list[str]: ...


class Outbox:
    def __init__(self, queue: EventQueue) -> None:
        self._queue = queue
        self._held: dict[str, Event] = {}  # neither stored nor queued
        self._unstored: dict[str, Event] = {}  # queued, but not stored
        self._finished: set[str] = set()  # to be deleted from the database

    def hold(self, changes: Iterable[Change]) -> None:
        """Make an event for each change, and keep it back until it is stored."""
        self._held |= self._events_for(changes)

    def post_unstored(self, changes: Iterable[Change], *, held_too: bool) -> None:
        """Queue events for these changes without waiting for the database. If `held_too`, queue held events first."""
        self._collect_finished()
        events = self._events_for(changes)
        if held_too:
            events, self._held = self._held | events, {}
        if events:
            self._unstored |= events
            self._queue.post(list(events.values()))

    def to_store(self) -> list[Event]:
        self._collect_finished()
        return [*self._unstored.values(), *self._held.values()]

    def note_stored(self, events: Iterable[Event], refused: Collection[str] = ()) -> set[str]:
        """Queue the held events that have just been stored.

        The database did not store the `refused` diagnoses. Drop their held events, and return the ids that had any.
        """
        stored = [event for event in events if event.diagnosis not in refused]
        for event in stored:
            self._unstored.pop(event.id, None)
        if released := [self._held.pop(event.id) for event in stored if event.id in self._held]:
            self._queue.post(released)
        dropped = {event.diagnosis for event in self._held.values() if event.diagnosis in refused}
        self._held = {id: event for id, event in self._held.items() if event.diagnosis not in dropped}
        return dropped

    def to_delete(self) -> set[str]:
        self._collect_finished()
        return set(self._finished)

    def note_deleted(self, ids: set[str]) -> None:
        self._finished -= ids

    def take_over(self, events: list[Event]) -> None:
        """Queue events that another analyzer stored, ahead of this analyzer's unstored ones, which are newer."""
        if events:
            self._collect_finished()
            self._queue.post([one for one in events if one.id not in self._finished], before=self._unstored.keys())

    def _events_for(self, changes: Iterable[Change]) -> dict[str, Event]:
        events = (Event.of(*change) for change in changes if self._queue.receiver)
        return {event.id: event for event in events}

    def _collect_finished(self) -> None:
        for id in self._queue.take_finished():
            self._unstored.pop(id, None)
            self._finished.add(id)
