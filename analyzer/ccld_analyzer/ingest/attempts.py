"""Assigns each process to an attempt of its job.

No launcher numbers restarts the same way on every node. So a new attempt starts when a rank gets a second process, or
when a process starts after another has died.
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
from ..state.ranks import Rank
from . import limits

# Times from different agents may be this far off: agents read once a second, and batches take time to arrive.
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
    """One launch of a job, from its start to its end or restart."""

    job: Job
    launch: str
    born_at: float
    received_at: float
    name: str = ""
    user: str = ""
    meeting: int = 0
    # By rank; after an analyzer restart, this may list ranks that `job` lacks.
    processes: dict[int, int] = field(default_factory=dict)
    runs: set[str] = field(default_factory=set)
    first_death_at: float | None = None
    serial: int = field(default_factory=itertools.count().__next__)
    closed: bool = False  # the attempt has ended, and `job` has dropped its ranks

    @property
    def over(self) -> bool:
        ranks = self.job.rank_table
        return self.closed or (len(ranks) >= len(self.processes) and bool(ranks.gone.all()))


class Attempts:
    """All the attempts that the analyzer tracks, indexed by job key and by process."""

    def __init__(self) -> None:
        self.hosts = weakref.WeakValueDictionary[str, Hardware]()  # an entry lives as long as a rank on that host
        self._by_key: dict[str, list[Attempt]] = {}
        self._by_process: dict[int, tuple[Attempt, int]] = {}
        self._count = 0
        # By process: its attempt's serial number in the high bits, and its rank's row in the low bits.
        self._rows: dict[int, int] = {}
        self._by_serial: dict[int, Attempt] = {}

    def __iter__(self) -> Iterator[Attempt]:
        return iter([attempt for attempts in self._by_key.values() for attempt in attempts])

    @property
    def processes(self) -> int:
        return len(self._by_process)

    def find(self, process: int) -> tuple[Attempt, int] | None:
        """Return a process's attempt and rank number, or None if the process is unknown."""
        return self._by_process.get(process)

    def find_rank(self, process: int) -> Rank | None:
        attempt, number = self._by_process.get(process, (None, 0))
        return attempt.job.ranks.get(number) if attempt else None

    def set_row(self, process: int, attempt: Attempt, row: int) -> None:
        self._rows[process], self._by_serial[attempt.serial] = attempt.serial << _ROW_BITS | row, attempt

    def rows_of(self, processes: Column) -> tuple[list[Attempt], Column, Column]:
        """Look up many processes at once.

        Return their open attempts; each process's index into that list; and each process's row in its job's table of
        ranks. The last two are -1 for a process with no open attempt.
        """
        locations = np.array(list(map(self._rows.get, processes.tolist(), itertools.repeat(-1))), np.int64)
        serials = distinct(locations >> _ROW_BITS)
        attempts = [self._by_serial.get(serial) for serial in serials.tolist()]
        is_open = np.array([attempt is not None and not attempt.closed for attempt in attempts], bool)
        by_serial = np.where(is_open, is_open.cumsum() - 1, -1).astype(np.int16)
        places = by_serial[serials.searchsorted(locations >> _ROW_BITS)]
        rows = np.where(places >= 0, locations & (1 << _ROW_BITS) - 1, -1)
        return [attempt for attempt in attempts if attempt and not attempt.closed], places, rows

    def add(self, attempt: Attempt) -> None:
        self._by_key.setdefault(attempt.job.key, []).append(attempt)
        self._by_process.update({process: (attempt, rank) for rank, process in attempt.processes.items()})
        self._count += 1

    def of_job(self, key: str) -> list[Attempt]:
        return self._by_key.get(key, [])

    def recall(self, attempt: Attempt, processes: Mapping[int, int]) -> None:
        """Add the processes, by rank, that the database lists for an attempt from before the analyzer restarted."""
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
        """Add a new process to the attempt that it fits best, or to a new attempt, and return that attempt."""
        fitting = [attempt for attempt in self.of_job(key) if attempt.launch == launch and _fits(rank, attempt)]
        attempt = min(fitting, key=lambda attempt: abs(attempt.born_at - rank.born_at), default=None)
        if attempt is None:
            limit = limits.MAX_ATTEMPTS
            if self._count >= limit and sum(not other.over for other in self) >= limit:
                raise limits.NoRoom(f"this analyzer tracks {limit} jobs already")
            # This number stands until the database assigns one.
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
