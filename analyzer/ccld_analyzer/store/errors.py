"""What can go wrong with a database, by what is to be done about it."""

import re

import sqlalchemy as sa

# libpq gives no code for a connection that it could not make. A message in another language counts as an outage.
_NEEDS_A_PERSON = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|permission denied|not permitted to log in"
    r"|invalid .* value|unable to open|not a database|malformed|readonly database"
)
_NO_TABLE = re.compile(r"no such table|relation .* does not exist")


class StoreError(Exception):
    """It lasts until a person does something, unless it is one of those below."""


class Outage(StoreError):
    """The database is away, full, busy or silent, and may well come back."""


class NoTables(Outage):
    """An empty database has taken its place."""


class BadRow(StoreError):
    """The database works, and will never take this."""


def explain(error: Exception) -> StoreError:
    """Never with the statement, whose values may hold stacks, or with the URL, which may hold a password."""
    message = " ".join(str(getattr(error, "orig", None) or error).strip().partition("\n")[0].split())
    never_sent = type(error) is sa.exc.StatementError or isinstance(error, ValueError | OverflowError)
    if never_sent or isinstance(error, sa.exc.DataError | sa.exc.IntegrityError):
        return BadRow(message)
    if _NO_TABLE.search(message):
        return NoTables(message)
    if isinstance(error, sa.exc.ProgrammingError) or _NEEDS_A_PERSON.search(message):
        return StoreError(message)
    return Outage(message)
