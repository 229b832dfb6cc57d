"""Decides which analyzer owns an attempt: the one that its ranks report to.

An analyzer claims each attempt that is new to it. The database answers with the attempt's number and stored history.
"""

import contextlib
import heapq
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..monitor.job_monitor import StoredAttempt
from ..monitor.ledger import MAX_RESOLVED
from ..schema.events import Event
from ..schema.report import JobSummary
from . import rows, tables
from . import stored_events as events
from .clocks import Clock

# An ended attempt is found by a text search for this many of its process ids.
_PROCESSES_SOUGHT = 4
# Under another key, it is sought only if it ended within this time. Agents keep dead ranks' rings for less.
_ENDED_SOUGHT_S = 3600.0


@dataclass(frozen=True)
class Claim:
    summary: JobSummary
    launch: str
    processes: dict[int, int]  # by rank
    received_at: float  # on this analyzer's monotonic clock
    reconnecting: bool = False  # more of its ranks may be about to report
    taken: frozenset[int] = frozenset()  # the numbers of the job's other attempts that this analyzer tracks
    births: dict[int, int] = field(default_factory=dict)  # each rank's start time, in Unix seconds
    may_be_renamed: bool = False  # its key is only the spelling of the rank that was heard first


class Claimant(NamedTuple):
    """The analyzer that makes a claim."""

    owner: str
    receiver: str | None  # where its events go, if it has any action
    clock: Clock


class Grant(NamedTuple):
    attempt: StoredAttempt
    events: list[Event]  # that an earlier analyzer did not deliver


class Renaming(NamedTuple):
    """The attempt is stored under another key or launch, and must be claimed again with those."""

    key: str
    launch: str


class Denial(Enum):
    TOO_EARLY = auto()  # it may match a stored attempt, but none of that attempt's known ranks has reported yet
    THEIRS = auto()  # another analyzer has saved the attempt since it last reported to this one


Answer = Grant | Renaming | Denial


def settle(connection: sa.Connection, now: float, claimant: Claimant, claims: list[Claim]) -> list[Answer]:
    """Answer each claim: match it to a stored attempt by its processes, or store it as a new attempt."""
    answers: list[Answer] = []
    granted: dict[str, set[int]] = {}
    for claim in claims:
        numbers = granted.setdefault(claim.summary.job or "", set())
        answers.append(answer := _settle(connection, now, claimant, claim, claim.taken | numbers))
        if isinstance(answer, Grant):
            numbers.add(answer.attempt.number)
    return answers


def _settle(connection: sa.Connection, now: float, claimant: Claimant, claim: Claim, taken: frozenset[int]) -> Answer:
    owner, receiver, clock = claimant
    job, unsure = rows.storable(claim.summary.job or ""), False
    mine: dict[str, Any] = {"owner": owner} | ({"receiver": receiver} if receiver else {})
    for row, processes in _candidates(connection, job, claim, taken):
        # An attempt is stored with no processes while none of its ranks has a ring.
        if not (processes and processes.items().isdisjoint(claim.processes.items())):
            received_at = now - (clock.monotonic() - claim.received_at)
            # A write in the future only shows that the clock has been set back.
            if row.owner not in (owner, None) and received_at < row.written_at <= now:
                return Denial.THEIRS
            key = job, row.attempt
            mine |= {} if row.state == "ended" else {"written_at": now}
            rows.update(connection, tables.jobs, ("job", "attempt"), [rows.key_columns(key) | mine])
            (summary,) = rows.parse(JobSummary, [row.body]) or [claim.summary]
            diagnoses = rows.diagnoses_of(connection, key, resolved=MAX_RESOLVED)
            waiting = events.take_of_attempt(connection, now, key, receiver, owner) if receiver and diagnoses else []
            stored = StoredAttempt(
                row.attempt, summary, processes, diagnoses, row.patience_s, _births(row), row.gathered_s
            )
            return Grant(stored, waiting)
        unsure |= processes.keys().isdisjoint(claim.processes)
    if claim.may_be_renamed and claim.processes and (renaming := _stored_otherwise(connection, now, job, claim)):
        return renaming
    if unsure and claim.reconnecting:
        return Denial.TOO_EARLY
    last = connection.scalar(sa.select(sa.func.max(tables.jobs.c.attempt)).where(tables.jobs.c.job == job))
    key = job, 0 if last is None else last + 1
    # Store it as running until its diagnoses are saved: an attempt that is stored as ended is not diagnosed again.
    summary = claim.summary.model_copy(update={"attempt": key[1], "state": "running", "ended_at": None})
    mine |= {"launch": rows.storable(claim.launch), "written_at": now}
    connection.execute(tables.jobs.insert(), rows.key_columns(key) | rows.job_row(summary) | mine)
    rows.upsert(
        connection, tables.processes, ("job", "attempt"), rows.processes_row(key, claim.processes, claim.births)
    )
    return Grant(StoredAttempt(key[1]), [])


def _stored_otherwise(connection: sa.Connection, now: float, job: str, claim: Claim) -> Renaming | None:
    """Search the recent attempts of all jobs for the claim's processes."""
    jobs, processes = tables.jobs.c, tables.processes.c
    recent = jobs.state != "ended"
    if claim.summary.state == "ended":
        recent |= (jobs.state == "ended") & (jobs.written_at > now - _ENDED_SOUGHT_S)
    query = (
        sa.select(jobs.job, jobs.launch)
        .join_from(tables.jobs, tables.processes, (jobs.job == processes.job) & (jobs.attempt == processes.attempt))
        .where(recent, sa.or_(*map(sa.cast(processes.by_rank, sa.Text).contains, _sought(claim))))
        .order_by(jobs.position)
    )
    found = [Renaming(*row) for row in connection.execute(query)]
    return found[0] if found and (job, rows.storable(claim.launch)) not in found else None


def _sought(claim: Claim) -> list[str]:
    return [f'"{claim.processes[rank]:x}"' for rank in heapq.nsmallest(_PROCESSES_SOUGHT, claim.processes)]


def _births(row: Any) -> dict[int, int]:
    with contextlib.suppress(ValueError, TypeError, AttributeError):  # the column is damaged or null
        return {int(rank): int(at) for rank, at in json.loads(row.births).items()}
    return {}


def _candidates(
    connection: sa.Connection, job: str, claim: Claim, taken: frozenset[int]
) -> Iterator[tuple[Any, dict[int, int]]]:
    """Yield the stored attempts that a claim may match, each with its processes by rank."""
    jobs, processes = tables.jobs.c, tables.processes.c
    text = sa.cast(processes.by_rank, sa.Text)
    query = (
        sa.select(jobs.attempt, jobs.state, jobs.owner, jobs.written_at, jobs.patience_s, jobs.gathered_s)
        .add_columns(rows.body(tables.jobs), text.label("by_rank"), sa.cast(processes.births, sa.Text).label("births"))
        .join_from(tables.jobs, tables.processes, (jobs.job == processes.job) & (jobs.attempt == processes.attempt))
        .where(jobs.job == job, jobs.launch == rows.storable(claim.launch))
        .where(sa.or_(jobs.state != "ended", *map(text.contains, _sought(claim))))
        .order_by(jobs.attempt)
    )
    for row in connection.execute(query).all():
        if row.attempt not in taken:
            with contextlib.suppress(ValueError, TypeError, AttributeError):  # skip a damaged row
                yield row, {int(rank): int(process, 16) for rank, process in json.loads(row.by_rank).items()}
