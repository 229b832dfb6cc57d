"""Keeps the webhook's queue and the database's copy of it in step. Only the analyzer's own thread may call it.

An event is posted once it is stored with its diagnosis. While the database is away it is posted at once, and stored
later if it still waits.
"""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from ..schema.events import Event
from ..schema.report import Diagnosis

if TYPE_CHECKING:
    from ..actions.webhook import Webhook


class Outbox:
    def __init__(self, webhook: "Webhook | None") -> None:
        self._webhook = webhook
        self._held: dict[str, Event] = {}  # neither stored nor posted
        self._unstored: dict[str, Event] = {}  # posted
        self._finished: set[str] = set()  # the database may still have these

    def hold(self, news: Iterable[tuple[str, Diagnosis]]) -> None:
        if self._webhook is not None:
            self._held |= {event.id: event for event in (Event.of(*one) for one in news)}

    def post_unstored(self, news: Iterable[tuple[str, Diagnosis]], *, held_too: bool) -> None:
        """Post the news without waiting for the database, after what is held if `held_too`."""
        self._collect()
        waiting = set() if held_too else set(self._held)
        self.hold(news)
        events = {id: event for id, event in self._held.items() if id not in waiting}
        self._unstored |= events
        self._post(list(events.values()))

    def to_store(self) -> list[Event]:
        self._collect()
        return [*self._unstored.values(), *self._held.values()]

    def note_stored(self, events: Iterable[Event], refused: Collection[str] = ()) -> set[str]:
        """Post these events, but for those of the `refused` diagnoses. Return the diagnoses whose events are void."""
        stored = [event for event in events if event.diagnosis not in refused]
        for event in stored:
            self._unstored.pop(event.id, None)
        self._post([event for event in stored if event.id in self._held])
        void = [event for event in self._held.values() if event.diagnosis in refused]
        for event in void:
            del self._held[event.id]
        return {event.diagnosis for event in void}

    def to_delete(self) -> set[str]:
        self._collect()
        return set(self._finished)

    def note_deleted(self, ids: set[str]) -> None:
        self._finished -= ids

    def take_over(self, events: list[Event]) -> None:
        """Post events that another analyzer stored. They are older than any that this one has yet to store."""
        if self._webhook is not None and events:
            self._collect()
            self._webhook.post([one for one in events if one.id not in self._finished], before=self._unstored.keys())

    def _post(self, events: list[Event]) -> None:
        if self._webhook is not None and events:
            self._webhook.post(events)
            for event in events:
                del self._held[event.id]

    def _collect(self) -> None:
        for id in self._webhook.take_finished() if self._webhook else ():
            self._unstored.pop(id, None)
            self._finished.add(id)
