"""Creates the SQLAlchemy engine for a database URL, with the settings that SQLite or PostgreSQL needs."""

import contextlib
import json
import sqlite3
import sys
from pathlib import Path
from typing import Any

import psutil
import pydantic_core
import sqlalchemy as sa

from .errors import StoreError
from .permissions import create_private, make_files_private

# Default libpq options, which the URL can override. They detect a server that has vanished within about 15 s.
_LIBPQ = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
    "client_encoding": "utf8",
    "fallback_application_name": "ccld",
}
# A write-ahead log needs memory that is shared through a file, which network file systems do not support.
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")


def make_engine(text: str) -> sa.Engine:
    try:
        url = sa.make_url(text)
        # Without this check, the driver's error would print the rest of the password as a host name.
        if url.host and "@" in url.host + (url.database or ""):
            raise StoreError("the password in the URL has an @, which must be written as %40")
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        if url.get_dialect().is_async:
            raise StoreError("the URL names an asynchronous driver: leave the driver out of the URL")
        engine = sa.create_engine(url, json_serializer=_json, **_options(url))
    except ImportError as error:
        fix = "run `pip install 'psycopg[binary]'`" if url.get_driver_name() == "psycopg" else "install it with pip"
        raise StoreError(
            f"the database driver is missing ({str(error).splitlines()[0]}): {fix} in {sys.prefix}"
        ) from error
    except (sa.exc.ArgumentError, TypeError, ValueError) as error:
        raise StoreError(
            "the value is not an SQLAlchemy URL such as sqlite:////var/lib/ccld/ccld.db or postgresql://USER@HOST/DATABASE"
        ) from error
    if engine.name == "sqlite" and not is_in_memory(url):
        if "uri" not in url.query:
            sa.event.listen(engine, "do_connect", lambda *_: create_private(Path(url.database or "")))
        sa.event.listen(engine, "connect", lambda connection, _: _prepare(connection))
    return engine


def is_in_memory(url: sa.URL) -> bool:
    nameless = url.database in (None, "", ":memory:") or url.query.get("mode") == "memory"
    return url.get_backend_name() == "sqlite" and nameless


def _options(url: sa.URL) -> dict[str, Any]:
    if is_in_memory(url):  # an in-memory database lasts only as long as its one connection
        return {"poolclass": sa.StaticPool, "connect_args": {"check_same_thread": False}}
    if url.get_driver_name() in ("psycopg", "psycopg2"):
        return {"connect_args": {name: value for name, value in _LIBPQ.items() if name not in url.query}}
    return {}


def _json(value: object) -> str:
    """Serialise a value as ASCII JSON, which a database of any encoding accepts. Leave out computed fields."""
    text = pydantic_core.to_json(value, round_trip=True).decode()
    return text if text.isascii() else json.dumps(json.loads(text))


def _prepare(connection: sqlite3.Connection) -> None:
    _, _, path = connection.execute("PRAGMA database_list").fetchone()
    make_files_private(file := Path(path).resolve())
    _choose_journal(connection, file)


def _choose_journal(connection: sqlite3.Connection, file: Path) -> None:
    """Turn on SQLite's write-ahead log if the file system supports it, so that reads never wait for a write."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if file.is_relative_to(mount.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    journal = "WAL" if mount and mount.fstype in _LOCAL_FILE_SYSTEMS else "DELETE"
    with contextlib.suppress(sqlite3.OperationalError):  # another analyzer has the file open, and has set the mode
        connection.execute(f"PRAGMA journal_mode = {journal}")
