"""Sorts processes into attempts.

No launcher numbers its restarts alike on every node, so attempts are told apart by what cannot be true of one: two
processes with one rank, or a process born after another has died.
"""

import itertools
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..state.columns import Column, distinct
from ..state.hardware import Hardware
from ..state.job import Job
from . import limits

# Agents read once a second, and their batches take a moment to arrive.
_TIMING_SLACK_S = 2.0
_ROW_BITS = 24


class Arrival(NamedTuple):
    """A process that is new to the analyzer."""

    number: int
    born_at: float
    received_at: float
    dead: bool
    liveness_at: float


@dataclass(eq=False)
class Attempt:
    job: Job
    launch: str
    born_at: float
    received_at: float
    name: str = ""
    user: str = ""
    meeting: int = 0
    processes: dict[int, int] = field(default_factory=dict)  # by rank; after a restart, more than `job` has yet
    runs: set[str] = field(default_factory=set)
    first_death_at: float | None = None
    serial: int = field(default_factory=itertools.count().__next__)
    closed: bool = False  # it has ended, and `job` no longer has its ranks

    @property
    def over(self) -> bool:
        ranks = self.job.rank_table
        return self.closed or (len(ranks) >= len(self.processes) and bool(ranks.gone.all()))


class Attempts:
    def __init__(self) -> None:
        self.hosts = weakref.WeakValueDictionary[str, Hardware]()  # held by their ranks
        self._by_key: dict[str, list[Attempt]] = {}
        self._by_process: dict[int, tuple[Attempt, int]] = {}
        self._count = 0
        # For each process that has a rank: its attempt's serial number, and below that the rank's row.
        self._rows: dict[int, int] = {}
        self._by_serial: dict[int, Attempt] = {}

    def __iter__(self) -> Iterator[Attempt]:
        return iter([attempt for attempts in self._by_key.values() for attempt in attempts])

    @property
    def processes(self) -> int:
        return len(self._by_process)

    def find(self, process: int) -> tuple[Attempt, int] | None:
        """A known process's attempt and rank."""
        return self._by_process.get(process)

    def seat(self, process: int, attempt: Attempt, row: int) -> None:
        self._rows[process], self._by_serial[attempt.serial] = attempt.serial << _ROW_BITS | row, attempt

    def rows_of(self, processes: Column) -> tuple[list[Attempt], Column, Column]:
        """Their open attempts; and for each process the place of its own among those, and its rank's row, or -1."""
        seats = np.array(list(map(self._rows.get, processes.tolist(), itertools.repeat(-1))), np.int64)
        serials = distinct(seats >> _ROW_BITS)
        attempts = [self._by_serial.get(serial) for serial in serials.tolist()]
        is_open = np.array([attempt is not None and not attempt.closed for attempt in attempts], bool)
        places = np.where(is_open, is_open.cumsum() - 1, -1).astype(np.int16)[serials.searchsorted(seats >> _ROW_BITS)]
        rows = np.where(places >= 0, seats & (1 << _ROW_BITS) - 1, -1)
        return [attempt for attempt in attempts if attempt and not attempt.closed], places, rows

    def add(self, attempt: Attempt) -> None:
        key = attempt.job.key
        self._by_key.setdefault(key, []).append(attempt)
        self._by_process.update({process: (attempt, rank) for rank, process in attempt.processes.items()})
        self._count += 1

    def of_job(self, key: str) -> list[Attempt]:
        return self._by_key.get(key, [])

    def recall(self, attempt: Attempt, processes: Mapping[int, int]) -> None:
        """Adds the processes that an earlier analyzer heard."""
        is_held = attempt in self.of_job(attempt.job.key)
        for rank, process in processes.items():
            if rank not in attempt.processes and process not in self._by_process:
                attempt.processes[rank] = process
                if is_held:
                    self._by_process[process] = attempt, rank

    def remove(self, attempt: Attempt) -> None:
        self._by_key[attempt.job.key].remove(attempt)
        if not self._by_key[attempt.job.key]:
            del self._by_key[attempt.job.key]
        for process in attempt.processes.values():
            del self._by_process[process]
            self._rows.pop(process, None)
        self._by_serial.pop(attempt.serial, None)
        self._count -= 1

    def place(self, process: int, key: str, launch: str, rank: Arrival) -> Attempt:
        fitting = [
            attempt for attempt in self._by_key.get(key, []) if attempt.launch == launch and _fits(rank, attempt)
        ]
        attempt = min(fitting, key=lambda attempt: abs(attempt.born_at - rank.born_at), default=None)
        if attempt is None:
            most = limits.MAX_ATTEMPTS
            if self._count >= most and sum(not other.over for other in self) >= most:
                raise limits.NoRoom(f"this analyzer follows {most} jobs already")
            # Until the database has given it a number.
            number = max((other.job.attempt + 1 for other in self.of_job(key)), default=0)
            attempt = Attempt(Job(key, number), launch, rank.born_at, rank.received_at)
            self.add(attempt)
        attempt.processes[rank.number] = process
        attempt.born_at = min(attempt.born_at, rank.born_at)
        self._by_process[process] = attempt, rank.number
        return attempt


def _fits(rank: Arrival, attempt: Attempt) -> bool:
    too_late = attempt.first_death_at is not None and rank.born_at > attempt.first_death_at + _TIMING_SLACK_S
    too_early = rank.dead and rank.liveness_at < attempt.born_at - _TIMING_SLACK_S
    return not ((attempt.closed and not rank.dead) or rank.number in attempt.processes or too_late or too_early)
