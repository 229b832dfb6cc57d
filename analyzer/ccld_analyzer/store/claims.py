"""An attempt belongs to the analyzer that hears its processes. The database gives it its number, and its past."""

import contextlib
import heapq
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import sqlalchemy as sa

from ..schema.events import Event
from ..schema.report import Diagnosis, JobSummary
from . import rows, tables
from . import stored_events as events

# As many as a ledger holds.
_RESOLVED_RECALLED = 256
# An attempt that has ended is looked up by a few of its processes, which the database searches for.
_PROCESSES_SOUGHT = 4


@dataclass(frozen=True)
class Claim:
    summary: JobSummary
    launch: str
    processes: dict[int, int]  # by rank
    received_at: float  # on this analyzer's monotonic clock
    gathering: bool = False  # more of its ranks may be about to be heard
    taken: frozenset[int] = frozenset()  # the numbers of the job's other attempts that this analyzer follows
    births: dict[int, int] = field(default_factory=dict)  # by rank, in the Unix seconds of the attempt's other times


@dataclass(frozen=True)
class Grant:
    number: int
    summary: JobSummary | None = None  # as it was stored, unless the attempt is new
    processes: dict[int, int] = field(default_factory=dict)
    diagnoses: list[Diagnosis] = field(default_factory=list)
    patience_s: float = 0.0
    births: dict[int, int] = field(default_factory=dict)
    gathered_s: float = 0.0
    events: list[Event] = field(default_factory=list)  # that an earlier analyzer has not delivered


class Denial(Enum):
    TOO_EARLY = auto()  # it may be a stored attempt, none of whose processes has been heard yet
    THEIRS = auto()  # another analyzer has written it since this one last heard it


def settle(
    connection: sa.Connection, now: float, owner: str, receiver: str | None, claims: list[Claim]
) -> list[Grant | Denial]:
    answers: list[Grant | Denial] = []
    granted: dict[str, set[int]] = {}
    for claim in claims:
        numbers = granted.setdefault(claim.summary.job or "", set())
        answers.append(answer := _settle(connection, now, owner, receiver, claim, claim.taken | numbers))
        if isinstance(answer, Grant):
            numbers.add(answer.number)
    return answers


def _settle(
    connection: sa.Connection, now: float, owner: str, receiver: str | None, claim: Claim, taken: frozenset[int]
) -> Grant | Denial:
    job, unsure = rows.storable(claim.summary.job or ""), False
    mine: dict[str, Any] = {"owner": owner} | ({"receiver": receiver} if receiver else {})
    for row, processes in _candidates(connection, job, claim, taken):
        if not processes.items().isdisjoint(claim.processes.items()):
            received_at = now - (time.monotonic() - claim.received_at)
            # A write in the future only shows that the clock has been set back.
            if row.owner not in (owner, None) and received_at < row.written_at <= now:
                return Denial.THEIRS
            key = job, row.attempt
            mine |= {} if row.state == "ended" else {"written_at": now}
            rows.update(connection, tables.jobs, ("job", "attempt"), [rows.key_columns(key) | mine])
            (summary,) = rows.parse(JobSummary, [row.body]) or [claim.summary]
            diagnoses = rows.diagnoses_of(connection, key, resolved=_RESOLVED_RECALLED)
            waiting = events.take_of_attempt(connection, now, key, receiver, owner) if receiver and diagnoses else []
            return Grant(
                row.attempt, summary, processes, diagnoses, row.patience_s, _births(row), row.gathered_s, waiting
            )
        unsure |= processes.keys().isdisjoint(claim.processes)
    if unsure and claim.gathering:
        return Denial.TOO_EARLY
    last = connection.scalar(sa.select(sa.func.max(tables.jobs.c.attempt)).where(tables.jobs.c.job == job))
    key = job, 0 if last is None else last + 1
    # It ends only together with its diagnoses: one that is stored as ended is never diagnosed again.
    summary = claim.summary.model_copy(update={"attempt": key[1], "state": "running", "ended_at": None})
    mine |= {"launch": rows.storable(claim.launch), "written_at": now}
    connection.execute(tables.jobs.insert(), rows.key_columns(key) | rows.job_row(summary) | mine)
    rows.upsert(
        connection, tables.processes, ("job", "attempt"), rows.processes_row(key, claim.processes, claim.births)
    )
    return Grant(key[1])


def _births(row: Any) -> dict[int, int]:
    with contextlib.suppress(ValueError, TypeError, AttributeError):  # it is damaged, or from an earlier release
        return {int(rank): int(at) for rank, at in json.loads(row.births).items()}
    return {}


def _candidates(
    connection: sa.Connection, job: str, claim: Claim, taken: frozenset[int]
) -> Iterator[tuple[Any, dict[int, int]]]:
    jobs, processes = tables.jobs.c, tables.processes.c
    text = sa.cast(processes.by_rank, sa.Text)
    sought = (f'"{claim.processes[rank]:x}"' for rank in heapq.nsmallest(_PROCESSES_SOUGHT, claim.processes))
    query = (
        sa.select(jobs.attempt, jobs.state, jobs.owner, jobs.written_at, jobs.patience_s, jobs.gathered_s)
        .add_columns(rows.body(tables.jobs), text.label("by_rank"), sa.cast(processes.births, sa.Text).label("births"))
        .join_from(tables.jobs, tables.processes, (jobs.job == processes.job) & (jobs.attempt == processes.attempt))
        .where(jobs.job == job, jobs.launch == rows.storable(claim.launch))
        .where(sa.or_(jobs.state != "ended", *map(text.contains, sought)))
        .order_by(jobs.attempt)
    )
    for row in connection.execute(query).all():
        if row.attempt not in taken:
            with contextlib.suppress(ValueError, TypeError, AttributeError):  # a damaged row is no attempt's
                yield row, {int(rank): int(process, 16) for rank, process in json.loads(row.by_rank).items()}
