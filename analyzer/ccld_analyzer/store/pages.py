"""Queries for one page of a REST list. Each returns the rows' JSON bodies and a cursor to the next page."""

from collections.abc import Mapping
from datetime import UTC

import sqlalchemy as sa

from ..schema.report import moment
from . import rows, tables

# A cursor among ended attempts has 17 digits: 10 for the end's Unix time, and 7 of the row's position, to break ties.
PLACES = 10**7


def newest(
    connection: sa.Connection, table: sa.Table, where: Mapping[str, object], limit: int, before: int | None
) -> tuple[list[str], int | None]:
    conditions = _conditions(table, where)
    if before is not None:
        conditions.append(table.c.position < sa.literal(before, sa.BigInteger))
    query = sa.select(table.c.position, rows.body(table)).where(*conditions).order_by(table.c.position.desc())
    found = connection.execute(query.limit(limit + 1)).all()
    return [row.body for row in found[:limit]], found[limit - 1].position if len(found) > limit else None


def last_ended(
    connection: sa.Connection, where: Mapping[str, object], limit: int, before: int | None
) -> tuple[list[str], int | None]:
    """List ended attempts, the last to end first. The cursor holds the sort key, so it works if its row is deleted."""
    jobs = tables.jobs
    end = sa.func.coalesce(jobs.c.ended_at, sa.literal(moment(1), jobs.c.ended_at.type))
    place, conditions = jobs.c.position % PLACES, _conditions(jobs, where)
    if before is not None:
        its_end, its_place = moment(before // PLACES), before % PLACES
        conditions.append((end < its_end) | ((end == its_end) & (place < its_place)))
    keys = sa.select(jobs.c.position, end.label("ended"), place.label("place")).where(*conditions)
    top = keys.order_by(sa.desc("ended"), sa.desc("place")).limit(limit + 1).subquery()  # without the large bodies
    query = sa.select(top, rows.body(jobs)).join_from(top, jobs, top.c.position == jobs.c.position)
    found = connection.execute(query.order_by(top.c.ended.desc(), top.c.place.desc())).all()
    bodies = [row.body for row in found[:limit]]
    if len(found) <= limit:
        return bodies, None
    last = found[limit - 1]
    ended_at = last.ended.replace(tzinfo=last.ended.tzinfo or UTC)  # SQLite keeps no zone
    return bodies, int(ended_at.timestamp()) * PLACES + last.place


def _conditions(table: sa.Table, where: Mapping[str, object]) -> list[sa.ColumnElement[bool]]:
    """Turn filters into SQL conditions, and skip those whose value is None."""
    return [
        _condition(table, name, rows.storable(value) if isinstance(value, str) else value)
        for name, value in where.items()
        if value is not None
    ]


def _condition(table: sa.Table, name: str, value: object) -> sa.ColumnElement[bool]:
    if name == "host":
        return table.c.id.in_(sa.select(tables.convictions.c.id).filter_by(host=value))
    return table.c[name] == value
