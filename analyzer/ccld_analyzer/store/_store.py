"""Saves and lists jobs and diagnoses. Any thread may call it."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from .._report import Diagnosis, JobSummary
from . import _tables as tables


class StoreError(Exception):
    pass


@dataclass(frozen=True)
class StoredJob:
    summary: JobSummary
    launch: str
    processes: dict[int, int]  # by rank


@dataclass
class Changes:
    jobs: dict[tuple[str, int], StoredJob] = field(default_factory=dict)
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)


class Store:
    def __init__(self, url: str) -> None:
        """Opens the database, and migrates it to this release's tables."""
        try:
            sqlite = sa.make_url(url).get_backend_name() == "sqlite"
            # SQLite gets one connection, used in turn, which also keeps a database in memory alive.
            options = {"poolclass": sa.StaticPool, "connect_args": {"check_same_thread": False}} if sqlite else {}
            self._engine = sa.create_engine(url, pool_pre_ping=not sqlite, **options)
        except ImportError as error:
            raise StoreError(f"its driver is missing ({error}): install it with pip") from error
        except (sa.exc.ArgumentError, ValueError) as error:
            raise StoreError("it is not an SQLAlchemy URL such as sqlite:////var/lib/ccld/ccld.db") from error
        self._turn = threading.Lock() if sqlite else contextlib.nullcontext()
        config = Config()
        config.set_main_option("script_location", f"{__package__}:migrations")
        with self._transaction() as connection:
            if sqlite:  # its driver begins no transaction for DDL, and half a migration could never be finished
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise StoreError(f"a newer ccld, or another program, has written it ({error})") from error

    def close(self) -> None:
        self._engine.dispose()

    def save(self, changes: Changes) -> None:
        with self._transaction() as connection:
            for (job, attempt), stored in changes.jobs.items():
                summary = stored.summary
                values = {"state": summary.state, "ended_at": summary.ended_at, "launch": stored.launch}
                processes = {str(rank): f"{process:x}" for rank, process in stored.processes.items()}
                body = {"processes": processes, "body": summary.model_dump(mode="json")}
                _upsert(connection, tables.jobs, {"job": job, "attempt": attempt}, values | body)
            for diagnosis in changes.diagnoses.values():
                whole = diagnosis.model_dump(mode="json")
                searched = {name: whole[name] for name in ("job", "attempt", "state", "class", "severity")}
                _upsert(connection, tables.diagnoses, {"id": diagnosis.id}, searched | {"body": whole})

    def jobs(self, where: Mapping[str, object], limit: int, before: int | None) -> tuple[list[JobSummary], int | None]:
        bodies, cursor = self._page(tables.jobs, where, limit, before)
        return [JobSummary.model_validate(body) for body in bodies], cursor

    def diagnoses(
        self, where: Mapping[str, object], limit: int, before: int | None
    ) -> tuple[list[Diagnosis], int | None]:
        bodies, cursor = self._page(tables.diagnoses, where, limit, before)
        return [Diagnosis.model_validate(body) for body in bodies], cursor

    def next_attempt_numbers(self) -> dict[str, int]:
        query = sa.select(tables.jobs.c.job, sa.func.max(tables.jobs.c.attempt) + 1).group_by(tables.jobs.c.job)
        with self._transaction() as connection:
            return {row[0]: row[1] for row in connection.execute(query)}

    def recent_jobs(self, ended_after: datetime) -> list[tuple[StoredJob, list[Diagnosis]]]:
        """The attempts that have not ended, or only lately, each with its diagnoses."""
        jobs, diagnoses = tables.jobs.c, tables.diagnoses.c
        query = sa.select(tables.jobs).where(jobs.ended_at.is_(None) | (jobs.ended_at > ended_after))
        recent = []
        with self._transaction() as connection:
            for row in connection.execute(query.order_by(jobs.position)).all():
                processes = {int(rank): int(process, 16) for rank, process in row.processes.items()}
                own = sa.select(diagnoses.body).filter_by(job=row.job, attempt=row.attempt).order_by(diagnoses.position)
                stored = StoredJob(JobSummary.model_validate(row.body), row.launch, processes)
                recent.append((stored, [Diagnosis.model_validate(body) for body in connection.scalars(own)]))
        return recent

    def _page(
        self, table: sa.Table, where: Mapping[str, object], limit: int, before: int | None
    ) -> tuple[list[Any], int | None]:
        """Newest first. A filter whose value is None is no filter."""
        conditions = [table.c[column] == value for column, value in where.items() if value is not None]
        if before is not None:
            conditions.append(table.c.position < before)
        query = sa.select(table.c.position, table.c.body).where(*conditions).order_by(table.c.position.desc())
        with self._transaction() as connection:
            rows = connection.execute(query.limit(limit + 1)).all()
        return [row.body for row in rows[:limit]], rows[limit - 1].position if len(rows) > limit else None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._turn, self._engine.begin() as connection:
                yield connection
        except sa.exc.SQLAlchemyError as error:
            raise StoreError(str(getattr(error, "orig", error)).strip().partition("\n")[0]) from error


def _upsert(connection: sa.Connection, table: sa.Table, key: dict[str, Any], values: dict[str, Any]) -> None:
    """One analyzer writes any one row, so nothing comes between the two statements."""
    if not connection.execute(table.update().filter_by(**key).values(values)).rowcount:
        connection.execute(table.insert().values(key | values))
