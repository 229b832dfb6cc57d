"""Sorts processes into attempts.

No launcher numbers its restarts alike on every node, so attempts are told apart by what cannot be true of one: two
processes with one rank, or a process born after another has died.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..state._hardware import Hardware
from ..state._job import Job, Rank

MOST_ATTEMPTS = 4096
# Agents read once a second, and their batches take a moment to arrive.
_TIMING_SLACK_S = 2.0


class TooManyJobs(Exception):
    pass


@dataclass(eq=False)
class Attempt:
    job: Job
    launch: str
    born_at: float
    heard_at: float
    name: str = ""
    user: str = ""
    meeting: int = 0
    processes: dict[int, int] = field(default_factory=dict)  # by rank; after a restart, more than `job` has yet
    runs: set[str] = field(default_factory=set)
    first_death_at: float | None = None
    closed: bool = False  # it had ended before this analyzer started

    @property
    def over(self) -> bool:
        ranks = self.job.ranks
        return self.closed or (len(ranks) >= len(self.processes) and all(rank.gone for rank in ranks.values()))


class Attempts:
    def __init__(self) -> None:
        self.next_numbers: dict[str, int] = {}
        self.hosts = weakref.WeakValueDictionary[str, Hardware]()  # held by their ranks
        self._by_key: dict[str, list[Attempt]] = {}
        self._by_process: dict[int, tuple[Attempt, int]] = {}
        self._count = 0

    def __iter__(self) -> Iterator[Attempt]:
        return iter([attempt for attempts in self._by_key.values() for attempt in attempts])

    def find(self, process: int) -> tuple[Attempt, int] | None:
        """A known process's attempt and rank."""
        return self._by_process.get(process)

    def add(self, attempt: Attempt) -> None:
        key = attempt.job.key
        self._by_key.setdefault(key, []).append(attempt)
        self._by_process.update({process: (attempt, rank) for rank, process in attempt.processes.items()})
        self.next_numbers[key] = max(self.next_numbers.get(key, 0), attempt.job.attempt + 1)
        self._count += 1

    def remove(self, attempt: Attempt) -> None:
        self._by_key[attempt.job.key].remove(attempt)
        if not self._by_key[attempt.job.key]:
            del self._by_key[attempt.job.key]
        for process in attempt.processes.values():
            del self._by_process[process]
        self._count -= 1

    def place(self, process: int, key: str, launch: str, rank: Rank) -> Attempt:
        fitting = [
            attempt for attempt in self._by_key.get(key, []) if attempt.launch == launch and _fits(rank, attempt)
        ]
        attempt = min(fitting, key=lambda attempt: abs(attempt.born_at - rank.born_at), default=None)
        if attempt is None:
            if self._count >= MOST_ATTEMPTS:
                raise TooManyJobs
            attempt = Attempt(Job(key, self.next_numbers.get(key, 0)), launch, rank.born_at, rank.heard_at)
            self.add(attempt)
        attempt.processes[rank.number] = process
        attempt.born_at = min(attempt.born_at, rank.born_at)
        self._by_process[process] = attempt, rank.number
        return attempt


def _fits(rank: Rank, attempt: Attempt) -> bool:
    too_late = attempt.first_death_at is not None and rank.born_at > attempt.first_death_at + _TIMING_SLACK_S
    too_early = rank.dead and rank.liveness_at < attempt.born_at - _TIMING_SLACK_S
    return not (attempt.closed or rank.number in attempt.processes or too_late or too_early)
