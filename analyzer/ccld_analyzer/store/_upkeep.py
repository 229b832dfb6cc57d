"""Attempts that no analyzer follows any more: they fall silent, then end, and at last are deleted."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from .._report import Diagnosis, JobSummary, moment
from .._resolutions import resolve
from . import _rows as rows
from . import _tables as tables
from ._owners import has_died_here

SILENT_JOB_ENDS_S = 3600.0
# An analyzer writes each of its attempts at least three times in this long.
LEASE_S = 60.0
# Attempts in one transaction, during which no other analyzer writes.
BATCH = 100
_UNENDED = ("running", "silent")
_jobs = tables.jobs.c


def predecessors(connection: sa.Connection) -> list[str | None]:
    """The analyzers that have died on this host, and left attempts."""
    owners = connection.scalars(sa.select(_jobs.owner).where(_jobs.state.in_(_UNENDED)).distinct())
    return [owner for owner in owners if has_died_here(owner)]


def inherit(connection: sa.Connection, owners: Collection[str | None]) -> list[tuple[JobSummary, list[Diagnosis]]]:
    """Their attempts that no analyzer has heard since, which are silent, each with its open diagnoses."""
    theirs = sa.or_(sa.false(), *(_jobs.owner == owner for owner in owners))
    _set_state(connection, _select(connection, theirs & (_jobs.state == "running"), None), {"state": "silent"})
    return [
        (summary, rows.diagnoses_of(connection, (row.job, row.attempt), resolved=0))
        for row in _select(connection, theirs & (_jobs.state == "silent"), None)
        for summary in rows.parse(JobSummary, [row.body])
    ]


def sweep(connection: sa.Connection, now: float) -> list[Diagnosis]:
    """Returns the diagnoses that it resolves."""
    lapsed = _select(connection, (_jobs.state == "running") & (_jobs.written_at < now - LEASE_S), BATCH)
    _set_state(connection, lapsed, {"state": "silent"})
    lost = _select(connection, (_jobs.state == "silent") & (_jobs.written_at < now - SILENT_JOB_ENDS_S), BATCH)
    # With no owner, so that one which comes back writes all that it knows again.
    _set_state(connection, lost, {"state": "ended", "ended_at": moment(now)}, owner=None, written_at=now)
    unresolved = [one for row in lost for one in rows.diagnoses_of(connection, (row.job, row.attempt), resolved=0)]
    resolved = [resolve(diagnosis, "job_ended", now) for diagnosis in unresolved]
    for diagnosis in resolved:
        rows.save_diagnosis(connection, diagnosis)
    return resolved


def expire(connection: sa.Connection, ended_before: float) -> int:
    """Returns how many attempts it deleted."""
    old = sa.select(_jobs.job, _jobs.attempt).where(_jobs.state == "ended", _jobs.written_at < ended_before)
    keys = [(row.job, row.attempt) for row in connection.execute(old.limit(BATCH))]
    for table in (tables.convictions, tables.diagnoses, tables.processes, tables.jobs) if keys else ():
        connection.execute(table.delete().where(rows.has_key(table, keys)))
    return len(keys)


def _select(connection: sa.Connection, condition: sa.ColumnElement[bool], limit: int | None) -> Sequence[Any]:
    query = sa.select(_jobs.job, _jobs.attempt, rows.body(tables.jobs)).where(condition)
    return connection.execute(query.limit(limit)).all()


def _set_state(connection: sa.Connection, found: Sequence[Any], fields: dict[str, Any], **columns: Any) -> None:
    changed = []
    for row in found:
        (summary,) = rows.parse(JobSummary, [row.body]) or [JobSummary(job=row.job, attempt=row.attempt)]
        key = rows.key_columns((row.job, row.attempt))
        changed.append(key | rows.job_row(summary.model_copy(update=fields)) | columns)
    rows.update(connection, tables.jobs, ("job", "attempt"), changed)
