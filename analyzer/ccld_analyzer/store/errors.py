"""Database errors, grouped by what the analyzer should do about them."""

import re

import sqlalchemy as sa

# libpq gives no code for a connection that it could not make. A message in another language counts as an outage.
_NEEDS_A_PERSON = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|permission denied|not permitted to log in"
    r"|invalid .* value|unable to open|not a database|malformed|readonly database"
)
_NO_TABLE = re.compile(r"no such table|relation .* does not exist")


class StoreError(Exception):
    """A database failure. Unless it is an `Outage` or a `BadRow`, it lasts until a person fixes it."""


class Outage(StoreError):
    """The database is unreachable, full, busy or not answering. It may recover by itself."""


class NoTables(Outage):
    """ccld's tables are missing, as when the database was replaced by an empty one."""


class BadRow(StoreError):
    """The database works, but will always refuse one of the rows that were written."""


def explain(error: Exception) -> StoreError:
    """Convert a driver's error. Leave out the statement and the URL, which may hold stacks and a password."""
    message = " ".join(str(getattr(error, "orig", None) or error).strip().partition("\n")[0].split())
    never_sent = type(error) is sa.exc.StatementError or isinstance(error, ValueError | OverflowError)
    if never_sent or isinstance(error, sa.exc.DataError | sa.exc.IntegrityError):
        return BadRow(message)
    if _NO_TABLE.search(message):
        return NoTables(message)
    if isinstance(error, sa.exc.ProgrammingError) or _NEEDS_A_PERSON.search(message):
        return StoreError(message)
    return Outage(message)
