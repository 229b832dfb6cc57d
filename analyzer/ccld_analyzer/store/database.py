"""Runs transactions. Each locks against other analyzers, has a time limit, and raises only `StoreError`."""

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

from .clocks import Clock
from .engines import is_in_memory, make_engine
from .errors import NoTables, Outage, StoreError, explain

_Result = TypeVar("_Result")

# PostgreSQL's advisory lock: "ccld" in ASCII.
_LOCK = 0x63636C64
# After this long the server cancels a statement, or disconnects an analyzer that froze while it held the lock.
_SERVER_GIVES_UP_MS = 20_000
# After this long the analyzer disconnects from a frozen server or proxy, whose kernel still answers keepalives.
GIVE_UP_S = 30.0
_MIGRATION_S = 3600.0
# A connection that broke while idle in the pool fails within this time. The transaction is then tried once more.
_STALE_WITHIN_S = 1.0
# Alembic keeps the migration under way in globals.
_migrating = threading.Lock()


class Database:
    def __init__(self, url: str, clock: Clock) -> None:
        self._engine, self._clock = make_engine(url), clock
        self.in_memory = is_in_memory(self._engine.url)
        self._turn = threading.Lock() if self.in_memory else contextlib.nullcontext()
        self._migrated = False

    def close(self) -> None:
        self._engine.dispose()

    def checkpoint(self) -> bool:
        """Move SQLite's write-ahead log into the database's own file. Return False if a reader blocks that."""
        if self._engine.name != "sqlite":
            return True
        return not self._transact(lambda it: it.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar(), GIVE_UP_S)

    def migrate(self) -> None:
        if not self._migrated:
            self._transact(self._upgrade, _MIGRATION_S)
            self._migrated = True

    def read(self, work: Callable[[sa.Connection], _Result]) -> _Result:
        if not self._migrated:
            raise Outage("no connection has succeeded yet")
        return self._transact(work, GIVE_UP_S)

    def write(self, work: Callable[[sa.Connection, float], _Result], *, exclusive: bool) -> _Result:
        """Call `work(connection, database_time)` in a transaction, and once more if the connection was stale.

        Only under the `exclusive` lock may the work change another analyzer's attempts.
        """
        self.migrate()
        return self._transact(
            lambda connection: work(connection, _begin(connection, self._clock, exclusive=exclusive)), GIVE_UP_S
        )

    def _upgrade(self, connection: sa.Connection) -> None:
        _begin(connection, self._clock, exclusive=True, limit_ms=int(_MIGRATION_S * 1000))
        config = Config()
        config.set_main_option("script_location", f"{__package__}:migrations")
        config.attributes["connection"] = connection
        try:
            with _migrating:
                command.upgrade(config, "head")
        except CommandError as error:
            raise StoreError(f"a newer ccld, or another program, has written this database ({error})") from error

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


def _begin(connection: sa.Connection, clock: Clock, *, exclusive: bool, limit_ms: int = _SERVER_GIVES_UP_MS) -> float:
    """Take the lock that analyzers share, and return the Unix time by the database's clock, which they also share."""
    if connection.dialect.name == "postgresql":
        limits = {"statement_timeout": limit_ms, "idle_in_transaction_session_timeout": _SERVER_GIVES_UP_MS}
        connection.execute(sa.select(*(sa.func.set_config(name, str(ms), True) for name, ms in limits.items())))
        lock = sa.func.pg_advisory_xact_lock if exclusive else sa.func.pg_advisory_xact_lock_shared
        return float(
            connection.execute(sa.select(lock(_LOCK), sa.extract("epoch", sa.func.clock_timestamp()))).one()[1]
        )
    if connection.dialect.name == "sqlite":  # its driver would begin only at the first write, and never for DDL
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    return clock.time()


@contextlib.contextmanager
def _deadline(connection: sa.Connection, limit_s: float) -> Iterator[None]:
    """Shut the connection's socket after `limit_s`. libpq has no timeout of its own for a reply."""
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
