"""Cleans up the attempts that no analyzer tracks: marks them as silent, later as ended, and at last deletes them."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from ..monitor.job_monitor import SILENT_JOB_ENDS_S
from ..monitor.snapshot import JobSnapshot
from ..schema.events import Event
from ..schema.report import JobSummary, moment
from ..schema.resolutions import resolve
from . import rows, tables
from . import stored_events as events
from .clocks import WallClockSteps
from .owners import has_died_here

# An attempt that is not saved for this long counts as abandoned. Its analyzer saves it at least three times as often.
LEASE_S = 60.0
# The max attempts in one transaction, during which no other analyzer writes.
BATCH = 100
_UNENDED = ("running", "silent")
_jobs = tables.jobs.c


def predecessors(connection: sa.Connection) -> list[str | None]:
    """List the analyzers that died on this host and left attempts that have not ended."""
    owners = connection.scalars(sa.select(_jobs.owner).where(_jobs.state.in_(_UNENDED)).distinct())
    return [owner for owner in owners if has_died_here(owner)]


def inherit(connection: sa.Connection, owners: Collection[str | None]) -> list[JobSnapshot]:
    """Mark the attempts that these dead analyzers still own as silent, and return them with their open diagnoses."""
    theirs = sa.or_(sa.false(), *(_jobs.owner == owner for owner in owners))
    _set_state(connection, _select(connection, theirs & (_jobs.state == "running"), None), {"state": "silent"})
    return [
        JobSnapshot(summary, rows.diagnoses_of(connection, (row.job, row.attempt), resolved=0))
        for row in _select(connection, theirs & (_jobs.state == "silent"), None)
        for summary in rows.parse(JobSummary, [row.body])
    ]


def sweep(connection: sa.Connection, now: float, steps: WallClockSteps, receiver: str | None) -> None:
    """Mark the attempts that no analyzer has written lately as silent, and end those that stay silent too long."""
    unended = _jobs.state.in_(_UNENDED)
    connection.execute(tables.jobs.update().where(unended, _jobs.written_at > now + LEASE_S).values(written_at=now))
    lapsed = _select(connection, (_jobs.state == "running") & (_jobs.written_at < steps.before(LEASE_S)), BATCH)
    _set_state(connection, lapsed, {"state": "silent"})
    lost = (_jobs.state == "silent") & (_jobs.written_at < steps.before(SILENT_JOB_ENDS_S))
    for row in _select(connection, lost, BATCH):
        _end(connection, now, row, row.receiver or receiver)


def expire(connection: sa.Connection, now: float, running_s: float, keep_s: float) -> int:
    """Delete attempts that ended over `keep_s` of analyzers' running time ago, and return how many."""
    ended = _jobs.state == "ended"
    connection.execute(tables.jobs.update().where(ended, _jobs.kept_from_s.is_(None)).values(kept_from_s=running_s))
    old = sa.select(_jobs.job, _jobs.attempt).where(ended, _jobs.kept_from_s < running_s - keep_s)
    if keys := [(row.job, row.attempt) for row in connection.execute(old.limit(BATCH))]:
        events.expire(connection, now, keys)
        for table in (tables.convictions, tables.diagnoses, tables.processes, tables.jobs):
            connection.execute(table.delete().where(rows.has_key(table, keys)))
    return len(keys)


def _end(connection: sa.Connection, now: float, row: Any, receiver: str | None) -> None:
    """End an attempt and resolve its diagnoses, dated to when the attempt last reported."""
    received_at = _summary(row).last_heard_at or moment(row.written_at)
    # Clear the owner, so that if that analyzer comes back it claims the attempt and saves all of it again.
    _set_state(connection, [row], {"state": "ended", "ended_at": received_at}, owner=None, written_at=now)
    for unresolved in rows.diagnoses_of(connection, (row.job, row.attempt), resolved=0):
        rows.save_diagnosis(connection, resolved := resolve(unresolved, "job_ended", received_at.timestamp(), now))
        if receiver:
            events.add(connection, now, [Event.of("resolved", resolved)], receiver, None)


def _select(connection: sa.Connection, condition: sa.ColumnElement[bool], limit: int | None) -> Sequence[Any]:
    query = sa.select(_jobs.job, _jobs.attempt, _jobs.written_at, _jobs.receiver, rows.body(tables.jobs))
    return connection.execute(query.where(condition).limit(limit)).all()


def _summary(row: Any) -> JobSummary:
    (summary,) = rows.parse(JobSummary, [row.body]) or [JobSummary(job=row.job, attempt=row.attempt)]
    return summary


def _set_state(connection: sa.Connection, found: Sequence[Any], fields: dict[str, Any], **columns: Any) -> None:
    changed = []
    for row in found:
        key = rows.key_columns((row.job, row.attempt))
        changed.append(key | rows.job_row(_summary(row).model_copy(update=fields)) | columns)
    rows.update(connection, tables.jobs, ("job", "attempt"), changed)
