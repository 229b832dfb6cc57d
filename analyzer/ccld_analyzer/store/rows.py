"""Converts jobs and diagnoses to database rows and back."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from ..schema.report import Diagnosis, JobSummary
from . import tables

Model = TypeVar("Model", JobSummary, Diagnosis)
Key = tuple[str, int]  # identifies an attempt: its job's key and its number


def storable(text: str) -> str:
    """Replace the characters that a database refuses: NUL in PostgreSQL, and lone surrogates in all of them."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}").encode(errors="replace").decode()


def body(table: sa.Table) -> sa.Label[str]:
    """Select a table's JSON body as text, so that one row with bad JSON does not fail the whole query."""
    return sa.cast(table.c.body, sa.Text).label("body")


def parse(model: type[Model], bodies: Iterable[str]) -> list[Model]:
    """Parse rows' JSON bodies, and skip those that are damaged."""
    parsed = []
    for text in bodies:
        with contextlib.suppress(ValueError):
            parsed.append(model.model_validate_json(text))
    return parsed


def key_columns(key: Key) -> dict[str, Any]:
    return {"job": storable(key[0]), "attempt": key[1]}


def job_row(summary: JobSummary) -> dict[str, Any]:
    names = {"name": summary.name and storable(summary.name), "user": summary.user and storable(summary.user)}
    return names | {"state": summary.state, "ended_at": summary.ended_at, "kept_from_s": None, "body": summary}


def processes_row(key: Key, processes: Mapping[int, int], births: Mapping[int, int]) -> dict[str, Any]:
    by_rank = {str(rank): f"{process:x}" for rank, process in processes.items()}
    return key_columns(key) | {"by_rank": by_rank, "births": {str(rank): at for rank, at in births.items()}}


def save_diagnosis(connection: sa.Connection, diagnosis: Diagnosis) -> None:
    own = {"remedy": diagnosis.remedy, "severity": diagnosis.severity, "body": diagnosis}
    upsert(connection, tables.diagnoses, ("id",), _verdict_columns(diagnosis) | own)
    connection.execute(tables.convictions.delete().filter_by(id=diagnosis.id))
    if convictions := conviction_rows(diagnosis):
        connection.execute(tables.convictions.insert(), convictions)


def conviction_rows(diagnosis: Diagnosis) -> list[dict[str, Any]]:
    shared = _verdict_columns(diagnosis)
    shared |= {"remedy": diagnosis.current_remedy(), "detected_at": diagnosis.detected_at.timestamp()}
    shared |= {"witness": storable(tenant) if (tenant := diagnosis.current_witness()) else None}
    return [shared | {"host": host} for host in set(map(storable, diagnosis.blamed_hosts()))]


def _verdict_columns(diagnosis: Diagnosis) -> dict[str, Any]:
    verdict = {"id": diagnosis.id, "state": diagnosis.state, "class": diagnosis.kind, "cause": diagnosis.cause}
    return key_columns((diagnosis.job, diagnosis.attempt)) | verdict


def has_key(table: sa.Table, keys: Iterable[Key]) -> sa.ColumnElement[bool]:
    pairs = [(storable(job), attempt) for job, attempt in keys]
    # SQLite uses no index for a list of pairs.
    return table.c.job.in_({job for job, _ in pairs}) & sa.tuple_(table.c.job, table.c.attempt).in_(pairs)


def update(connection: sa.Connection, table: sa.Table, key: Sequence[str], rows: Sequence[dict[str, Any]]) -> int:
    """Update the rows that match on the `key` columns, and return how many matched."""
    statement = table.update().where(*(table.c[name] == sa.bindparam(f"its_{name}") for name in key))
    bound = [{f"its_{name}" if name in key else name: value for name, value in row.items()} for row in rows]
    return connection.execute(statement, bound).rowcount if rows else 0


def upsert(connection: sa.Connection, table: sa.Table, key: Sequence[str], row: dict[str, Any]) -> None:
    """Update a row, or insert it. The two statements cannot race, because only an attempt's owner writes its rows."""
    if not update(connection, table, key, [row]):
        connection.execute(table.insert(), row)


def diagnoses_of(connection: sa.Connection, key: Key, *, resolved: int) -> list[Diagnosis]:
    """Return an attempt's open diagnoses and up to `resolved` of its latest resolved ones, oldest first."""
    table = tables.diagnoses
    own = sa.select(table.c.position, body(table)).filter_by(**key_columns(key)).order_by(table.c.position.desc())
    rows = list(connection.execute(own.where(table.c.state == "open")))
    if resolved:
        rows += connection.execute(own.where(table.c.state != "open").limit(resolved))
    return parse(Diagnosis, (row.body for row in sorted(rows)))
