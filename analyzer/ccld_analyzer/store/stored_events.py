"""The table of undelivered events. One analyzer, the sender, delivers each. If it dies, another analyzer takes over."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from ..schema.events import Event
from . import rows, tables
from .owners import has_died_here

# A sender that has not renewed its lease for this long counts as stopped. It renews it every 5 s.
LEASE_S = 30.0
# Events for one webhook URL wait this long for an analyzer with that URL, before one with another URL takes them.
_OTHER_RECEIVER_AFTER_S = 3600.0
# SQLite takes 32,766 values in one statement.
_CHUNK = 1000
_events, _senders = tables.events.c, tables.senders.c


def add(connection: sa.Connection, now: float, events: Sequence[Event], receiver: str, sender: str | None) -> None:
    """Store the events that are not stored yet. An earlier write may have succeeded though its reply was lost."""
    for some in _chunks(events):
        known = set(connection.scalars(sa.select(_events.id).where(_events.id.in_([event.id for event in some]))))
        shared = {"receiver": receiver, "sender": sender, "made_at": now}
        if new := [event._asdict() | shared for event in some if event.id not in known]:
            connection.execute(tables.events.insert(), new)
    if events and sender:
        _renew(connection, now, sender)


def delete(connection: sa.Connection, ids: Collection[str]) -> None:
    for some in _chunks(list(ids)):
        connection.execute(tables.events.delete().where(_events.id.in_(some)))


def take_orphans(connection: sa.Connection, now: float, receiver: str, sender: str, *, starting: bool) -> list[Event]:
    """Renew the sender's lease, and give it the events of senders that have died or stopped.

    When `starting`, it takes over from analyzers that died on this host even if their webhook URL was different,
    because the URL may have been corrected since.
    """
    renewed, orphans = _leases(connection), []
    groups = sa.select(_events.sender, _events.receiver, sa.func.max(_events.made_at))
    for other, theirs, made_at in connection.execute(groups.group_by(_events.sender, _events.receiver)).all():
        if other == sender:
            _renew(connection, now, sender)
        elif _has_gone(other, renewed, now):
            is_successor = starting and other is not None and has_died_here(other)
            if theirs == receiver or is_successor or now - renewed.get(other, made_at) > _OTHER_RECEIVER_AFTER_S:
                orphans.append((_events.sender == other) & (_events.receiver == theirs))
    if renewed:
        idle = ~sa.select(_events.sender).where(_events.sender == _senders.sender).exists()
        connection.execute(tables.senders.delete().where(idle))
    return _take(connection, now, sa.or_(*orphans), receiver, sender) if orphans else []


def take_of_attempt(connection: sa.Connection, now: float, key: rows.Key, receiver: str, sender: str) -> list[Event]:
    """Give an attempt's undelivered events to its new analyzer, which must deliver them before its own."""
    renewed = _leases(connection)
    living = [other for other in renewed if not _has_gone(other, renewed, now)]
    free = (_events.receiver == receiver) | _events.sender.is_(None) | _events.sender.not_in(living)
    return _take(
        connection, now, _of_attempts([key]) & free & _events.sender.is_distinct_from(sender), receiver, sender
    )


def give_up(connection: sa.Connection, now: float, sender: str) -> None:
    """End the sender's lease, so that the next analyzer takes its events at once."""
    connection.execute(tables.senders.update().filter_by(sender=sender).values(renewed_at=now - LEASE_S))


def expire(connection: sa.Connection, now: float, keys: Iterable[rows.Key]) -> None:
    """Delete the events of these attempts that no analyzer is trying to deliver."""
    living = sa.select(_senders.sender).where(_senders.renewed_at > now - LEASE_S)
    abandoned = _events.sender.is_(None) | _events.sender.not_in(living)
    connection.execute(tables.events.delete().where(_of_attempts(keys), abandoned))


def _take(
    connection: sa.Connection, now: float, which: sa.ColumnElement[bool], receiver: str, sender: str
) -> list[Event]:
    query = sa.select(_events.id, _events.diagnosis, _events.body).where(which).order_by(_events.position)
    if taken := [Event(*row) for row in connection.execute(query)]:
        connection.execute(tables.events.update().where(which).values(sender=sender, receiver=receiver))
        _renew(connection, now, sender)
    return taken


def _of_attempts(keys: Iterable[rows.Key]) -> sa.ColumnElement[bool]:
    return _events.diagnosis.in_(sa.select(tables.diagnoses.c.id).where(rows.has_key(tables.diagnoses, keys)))


def _leases(connection: sa.Connection) -> dict[str, float]:
    return {row.sender: row.renewed_at for row in connection.execute(sa.select(tables.senders))}


def _has_gone(sender: str | None, renewed: dict[str, float], now: float) -> bool:
    """Return whether a sender has stopped. A lease in the future counts as expired: the clock was set back.

    A wrong guess only delivers an event twice.
    """
    return sender is None or sender not in renewed or abs(now - renewed[sender]) >= LEASE_S or has_died_here(sender)


def _renew(connection: sa.Connection, now: float, sender: str) -> None:
    rows.upsert(connection, tables.senders, ("sender",), {"sender": sender, "renewed_at": now})


def _chunks(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK))
