"""Transactions that take their turn among analyzers, end in bounded time, and fail only with a StoreError."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from .engines import is_in_memory, make_engine
from .errors import NoTables, Outage, StoreError, explain

_Result = TypeVar("_Result")

# PostgreSQL's advisory lock: "ccld" in ASCII.
_LOCK = 0x63636C64
# After this the server drops a statement, or an analyzer that has frozen while it holds the lock.
_SERVER_GIVES_UP_MS = 20_000
# After this we drop a server that is frozen, or a proxy that is, whose kernel still answers keepalives.
GIVE_UP_S = 30.0
_MIGRATION_S = 3600.0
# A connection that broke while it lay in the pool says so at once.
_STALE_WITHIN_S = 1.0
# Alembic keeps the migration under way in globals.
_migrating = threading.Lock()


class Database:
    def __init__(self, url: str) -> None:
        self._engine = make_engine(url)
        self.in_memory = is_in_memory(self._engine.url)
        self._turn = threading.Lock() if self.in_memory else contextlib.nullcontext()
        self._migrated = False

    def close(self) -> None:
        self._engine.dispose()

    def checkpoint(self) -> bool:
        """Move SQLite's write-ahead log into the database's own file. Return False if a reader is in the way."""
        if self._engine.name != "sqlite":
            return True
        return not self._transact(lambda it: it.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar(), GIVE_UP_S)

    def migrate(self) -> None:
        if not self._migrated:
            self._transact(self._upgrade, _MIGRATION_S)
            self._migrated = True

    def read(self, work: Callable[[sa.Connection], _Result]) -> _Result:
        if not self._migrated:
            raise Outage("it has not been reached yet")
        return self._transact(work, GIVE_UP_S)

    def write(self, work: Callable[[sa.Connection, float], _Result], *, alone: bool) -> _Result:
        """`work` gets the database's time, and may be repeated. Only when `alone` may it touch another's attempts."""
        self.migrate()
        return self._transact(lambda connection: work(connection, _begin(connection, alone=alone)), GIVE_UP_S)

    def _upgrade(self, connection: sa.Connection) -> None:
        _begin(connection, alone=True, limit_ms=int(_MIGRATION_S * 1000))
        config = Config()
        config.set_main_option("script_location", f"{__package__}:migrations")
        config.attributes["connection"] = connection
        try:
            with _migrating:
                command.upgrade(config, "head")
        except CommandError as error:
            raise StoreError(f"a newer ccld, or another program, has written it ({error})") from error

    def _transact(self, work: Callable[[sa.Connection], _Result], limit_s: float, *, again: bool = True) -> _Result:
        began = time.monotonic()
        try:
            with self._turn, self._engine.connect() as connection, _deadline(connection, limit_s), connection.begin():
                return work(connection)
        except (
            sa.exc.SQLAlchemyError,
            self._engine.dialect.loaded_dbapi.Error,
            OSError,
            ValueError,
            OverflowError,
        ) as error:
            broke = isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated
            if again and broke and time.monotonic() - began < _STALE_WITHIN_S:
                return self._transact(work, limit_s, again=False)
            explained = explain(error)
            if isinstance(explained, NoTables):
                self._migrated = False
                self._engine.dispose()
            raise explained from error


def _begin(connection: sa.Connection, *, alone: bool, limit_ms: int = _SERVER_GIVES_UP_MS) -> float:
    """Waits for its turn, and returns the time by the one clock that all of the database's analyzers share."""
    if connection.dialect.name == "postgresql":
        limits = {"statement_timeout": limit_ms, "idle_in_transaction_session_timeout": _SERVER_GIVES_UP_MS}
        connection.execute(sa.select(*(sa.func.set_config(name, str(ms), True) for name, ms in limits.items())))
        lock = sa.func.pg_advisory_xact_lock if alone else sa.func.pg_advisory_xact_lock_shared
        return float(
            connection.execute(sa.select(lock(_LOCK), sa.extract("epoch", sa.func.clock_timestamp()))).one()[1]
        )
    if connection.dialect.name == "sqlite":  # its driver would begin only at the first write, and never for DDL
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    return time.time()


@contextlib.contextmanager
def _deadline(connection: sa.Connection, limit_s: float) -> Iterator[None]:
    """libpq has no timeout for an answer, but wakes when its socket is shut."""
    fileno = getattr(connection.connection.driver_connection, "fileno", None)
    if fileno is None:
        yield
        return
    with socket.socket(fileno=os.dup(fileno())) as line:

        def hang_up() -> None:
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(limit_s, hang_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
