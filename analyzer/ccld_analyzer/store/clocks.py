"""Ages that a step of the wall clock does not lengthen, so that it neither ends a job nor deletes one."""

import time

import sqlalchemy as sa

from . import tables


class RunningClock:
    """The seconds for which analyzers have run on a database. Time with no analyzer cannot be told from a step."""

    def __init__(self) -> None:
        self._ahead_s: float | None = None  # of this host's monotonic clock

    def advance(self, connection: sa.Connection) -> float:
        """Bring it up to date, and return its reading. The caller must have the database alone."""
        reading_s: float | None = connection.scalar(sa.select(tables.clock.c.running_s))
        if reading_s is None:  # somebody has emptied the tables
            connection.execute(tables.clock.insert().values(running_s=(reading_s := 0.0)))
        now = time.monotonic()
        if self._ahead_s is not None and now + self._ahead_s > reading_s:
            reading_s = now + self._ahead_s
            connection.execute(tables.clock.update().values(running_s=reading_s))
        self._ahead_s = reading_s - now
        return reading_s


class Steps:
    """How the database's wall clock has lately stood against this host's monotonic clock."""

    def __init__(self, remembered_s: float) -> None:
        self._remembered_s = remembered_s
        self._seen_at: dict[int, float] = {}  # by the whole seconds between the two clocks

    def note(self, wall_s: float) -> None:
        now = time.monotonic()
        recent = {gap_s: at for gap_s, at in self._seen_at.items() if now - at < self._remembered_s}
        self._seen_at = recent | {int(wall_s - now): now}

    def before(self, age_s: float) -> float:
        """Return a wall time such that whatever is dated earlier is at least this old."""
        now = time.monotonic()
        return now + min(gap_s for gap_s, at in self._seen_at.items() if now - at < age_s) - age_s
