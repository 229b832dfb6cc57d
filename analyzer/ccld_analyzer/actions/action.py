"""The interface that an action implements. The dispatcher does its queueing, retries and metrics."""

from typing import Protocol

from ..schema.events import Event


class Action(Protocol):
    name: str  # in the names of its metrics, as in ccld_NAME_queue_length
    label: str  # in the log, as in "the webhook at hooks.example"; it must hold no secret
    destination: str  # where events go; analyzers with the same one share events; only its hash is stored

    def apply(self, event: Event) -> None:
        """Deliver one event, in bounded time. The same event may come again, with the same id.

        Raise `Refused` to drop the event. After any other exception the event is tried again, and its message is
        logged.
        """


class Refused(Exception):
    """The destination will never accept this event."""


class EventFailed(Exception):
    """The failure may be caused by this one event, so events of other diagnoses need not wait for its retry."""
