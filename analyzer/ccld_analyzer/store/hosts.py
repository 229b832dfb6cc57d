"""Queries for the hosts that diagnoses have blamed, ranked by the number of jobs in which they were blamed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from ..schema.report import Conviction, Diagnosis, Host, moment
from ..schema.verdicts import Remedy
from . import tables
from .errors import Outage
from .rows import conviction_rows, storable

_LATEST = 5
# Unsaved diagnoses go into the query, and SQLite takes 32,766 values in one.
_MAX_UNSAVED = 2000


@dataclass(frozen=True)
class HostFilter:
    host: str | None = None
    remedy: str | None = None
    min_jobs: int = 1
    since: float | None = None  # in Unix seconds; a diagnosis that is still open counts however old it is


@dataclass(frozen=True)
class Unsaved:
    """Diagnoses that are not in the database yet."""

    newer: Sequence[Diagnosis] = ()  # these replace the stored version
    provisional: Sequence[Diagnosis] = ()  # found without the attempt's history, so the stored version wins


def with_unsaved(unsaved: Unsaved) -> sa.FromClause:
    """Return the table of blamed hosts as it will be once the unsaved diagnoses are saved."""
    stored = tables.convictions
    latest = {one.id: one for one in (*unsaved.provisional, *unsaved.newer)}
    if not latest:
        return stored
    added = [row for one in latest.values() for row in conviction_rows(one)]
    if max(len(added), len(unsaved.newer)) > _MAX_UNSAVED:
        raise Outage("too many diagnoses wait to be saved")
    kept = sa.select(stored).where(stored.c.id.not_in([one.id for one in unsaved.newer]))
    if not added:
        return kept.subquery()
    names = stored.c.keys()
    # Both SQLite and PostgreSQL number the columns of VALUES, and only one lets a subquery name them.
    listed = ", ".join(f"({', '.join(f':held_{name}_{place}' for name in names)})" for place in range(len(added)))
    bound = {f"held_{name}_{place}": row[name] for place, row in enumerate(added) for name in names}
    columns = (sa.column(f"column{place}", column.type) for place, column in enumerate(stored.c, 1))
    held = sa.text(f"VALUES {listed}").bindparams(**bound).columns(*columns).subquery()
    outranked = kept.where(stored.c.id == held.c[names.index("id")]).exists()
    return kept.union_all(sa.select(held).where(~outranked)).subquery()


def ranked(
    connection: sa.Connection, source: sa.FromClause, wanted: HostFilter, limit: int, skipped: int
) -> list[Host]:
    every = source.c
    counted = [] if wanted.host is None else [every.host == storable(wanted.host)]
    if wanted.since is not None:
        counted.append((every.detected_at >= wanted.since) | (every.state == "open"))
    jobs, last = sa.func.count(every.job.distinct()), sa.func.max(every.detected_at)
    drains, still_open = (
        sa.func.count().filter(it) for it in (every.remedy == Remedy.DRAIN_HOST, every.state == "open")
    )
    query = sa.select(every.host, sa.func.count(), jobs, still_open, drains, last).where(*counted).group_by(every.host)
    query = query.having(jobs >= wanted.min_jobs).order_by(jobs.desc(), last.desc(), every.host)
    if wanted.remedy is not None:
        query = query.having(drains > 0 if wanted.remedy == Remedy.DRAIN_HOST else drains == 0)
    totals = connection.execute(query.limit(limit).offset(sa.literal(skipped, sa.BigInteger))).all()
    latest = _latest(connection, source, [*counted, every.host.in_([row.host for row in totals])])
    return [
        Host(
            host=host,
            convictions=count,
            jobs=in_jobs,
            open=unresolved,
            remedy=Remedy.DRAIN_HOST if drained else Remedy.INVESTIGATE,
            last_convicted_at=moment(last_at),
            latest=latest[host],
        )
        for host, count, in_jobs, unresolved, drained, last_at in totals
    ]


def _latest(
    connection: sa.Connection, source: sa.FromClause, counted: list[sa.ColumnElement[bool]]
) -> dict[str, list[Conviction]]:
    """Return the latest diagnoses that blame each host. Prefer those that advise a drain, which explain its remedy."""
    every = source.c
    order = (every.remedy == Remedy.DRAIN_HOST).desc(), every.detected_at.desc(), every.id
    place = sa.func.row_number().over(partition_by=every.host, order_by=order).label("place")
    numbered = sa.select(source, place).where(*counted).subquery()
    query = sa.select(numbered).where(numbered.c.place <= _LATEST).order_by(numbered.c.detected_at.desc())
    latest = defaultdict(list)
    for row in connection.execute(query).mappings():
        fields = {name: row[name] for name in ("id", "job", "attempt", "class", "cause", "remedy")}
        latest[row["host"]].append(Conviction.model_validate(fields | {"detected_at": moment(row["detected_at"])}))
    return latest


def witnesses(connection: sa.Connection, since: float) -> list[tuple[str, str]]:
    """List (host, tenant) pairs where the tenant's job has blamed the host's hardware since `since`, or does now."""
    every = tables.convictions.c
    counted = every.witness.is_not(None), (every.detected_at >= since) | (every.state == "open")
    pairs = connection.execute(sa.select(every.host, every.witness).where(*counted).distinct())
    return [(host, tenant) for host, tenant in pairs]
