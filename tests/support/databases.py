"""A test's own way into a database, past the store."""

import contextlib
import sqlite3

import psycopg
import sqlalchemy

from support.paths import RELEASED


def sql(url, statement):
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
        result = connection.execute(sqlalchemy.text(statement))
        return result.all() if result.returns_rows else None


def load_released(url, migration="0001"):
    """What the release with this migration wrote: an ended attempt and a hung one, each with a diagnosis."""
    dump = (RELEASED / f"database-{migration}.{url.partition(':')[0]}.sql").read_text()
    if url.startswith("sqlite"):
        with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(dump)
    else:
        with psycopg.connect(url) as connection:
            connection.execute(dump)
