"""Measures the age of rows so that a step of the wall clock neither ends a job nor deletes one."""

from typing import Protocol

import sqlalchemy as sa

from . import tables


class Clock(Protocol):
    """The source of time: the `time` module, or a fake one in tests."""

    def monotonic(self) -> float: ...
    def time(self) -> float: ...


class RunningClock:
    """Counts the seconds for which analyzers have run on a database. Downtime is left out: it may be a clock step."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._ahead_s: float | None = None  # the count minus this host's monotonic clock

    def advance(self, connection: sa.Connection) -> float:
        """Update the stored count of running seconds, and return it. The caller must hold the exclusive lock."""
        reading_s: float | None = connection.scalar(sa.select(tables.clock.c.running_s))
        if reading_s is None:  # somebody has emptied the tables
            connection.execute(tables.clock.insert().values(running_s=(reading_s := 0.0)))
        now = self._clock.monotonic()
        if self._ahead_s is not None and now + self._ahead_s > reading_s:
            reading_s = now + self._ahead_s
            connection.execute(tables.clock.update().values(running_s=reading_s))
        self._ahead_s = reading_s - now
        return reading_s


class WallClockSteps:
    """Remembers the recent offsets between the database's wall clock and this host's monotonic clock."""

    def __init__(self, clock: Clock, remembered_s: float) -> None:
        self._clock, self._remembered_s = clock, remembered_s
        self._seen_at: dict[int, float] = {}  # when each offset, in whole seconds, was last seen

    def note(self, wall_s: float) -> None:
        now = self._clock.monotonic()
        recent = {gap_s: at for gap_s, at in self._seen_at.items() if now - at < self._remembered_s}
        self._seen_at = recent | {int(wall_s - now): now}

    def before(self, age_s: float) -> float:
        """Return a wall time such that any row dated earlier is at least `age_s` old, even if the clock has stepped."""
        now = self._clock.monotonic()
        return now + min(gap_s for gap_s, at in self._seen_at.items() if now - at < age_s) - age_s
