"""From a URL to an engine that is set up for its kind of database."""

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
from .permissions import close_files_to_others, create_closed

# libpq's names. The URL's own values win. A host that has vanished is noticed within about 15 s.
_LIBPQ = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
    "client_encoding": "utf8",
    "fallback_application_name": "ccld",
}
# A write-ahead log needs memory that is shared through a file, which NFS, Lustre and their like do not give.
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")


def make_engine(text: str) -> sa.Engine:
    try:
        url = sa.make_url(text)
        # Any other message would show the rest of the password, as a host's name.
        if url.host and "@" in url.host + (url.database or ""):
            raise StoreError("its password has an @, which a URL must spell as %40")
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        if url.get_dialect().is_async:
            raise StoreError("its driver is asynchronous: leave the driver out of the URL")
        engine = sa.create_engine(url, json_serializer=_json, **_options(url))
    except ImportError as error:
        cure = "run `pip install 'psycopg[binary]'`" if url.get_driver_name() == "psycopg" else "install it with pip"
        raise StoreError(f"its driver is missing ({str(error).splitlines()[0]}): {cure} in {sys.prefix}") from error
    except (sa.exc.ArgumentError, TypeError, ValueError) as error:
        raise StoreError(
            "it is not an SQLAlchemy URL such as sqlite:////var/lib/ccld/ccld.db or postgresql://USER@HOST/DATABASE"
        ) from error
    if engine.name == "sqlite" and not is_in_memory(url):
        if "uri" not in url.query:
            sa.event.listen(engine, "do_connect", lambda *_: create_closed(Path(url.database or "")))
        sa.event.listen(engine, "connect", lambda connection, _: _prepare(connection))
    return engine


def is_in_memory(url: sa.URL) -> bool:
    nameless = url.database in (None, "", ":memory:") or url.query.get("mode") == "memory"
    return url.get_backend_name() == "sqlite" and nameless


def _options(url: sa.URL) -> dict[str, Any]:
    if is_in_memory(url):  # it lives as long as its one connection
        return {"poolclass": sa.StaticPool, "connect_args": {"check_same_thread": False}}
    if url.get_driver_name() in ("psycopg", "psycopg2"):
        return {"connect_args": {name: value for name, value in _LIBPQ.items() if name not in url.query}}
    return {}


def _json(value: object) -> str:
    """In ASCII, which a database of any encoding takes."""
    text = pydantic_core.to_json(value, round_trip=True).decode()  # without computed fields
    return text if text.isascii() else json.dumps(json.loads(text))


def _prepare(connection: sqlite3.Connection) -> None:
    _, _, path = connection.execute("PRAGMA database_list").fetchone()
    close_files_to_others(file := Path(path).resolve())
    _choose_journal(connection, file)


def _choose_journal(connection: sqlite3.Connection, file: Path) -> None:
    """With a write-ahead log, reads never wait for a write. Without, they wait for its commit."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if file.is_relative_to(mount.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    journal = "WAL" if mount and mount.fstype in _LOCAL_FILE_SYSTEMS else "DELETE"
    with contextlib.suppress(sqlite3.OperationalError):  # another analyzer has it open, and has chosen
        connection.execute(f"PRAGMA journal_mode = {journal}")
