"""Assigns each process to an attempt of its job.

No launcher numbers restarts the same way on every node. So a new attempt starts when a rank gets a second process, or
when a process starts after another has died. Ranks that spell their job's key in different ways are matched by where
they meet, and the attempt has the key of the first to be heard.
"""

import heapq
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..state.columns import Column, distinct
from ..state.hardware import Hardware
from ..state.job import Job
from ..state.ranks import STALE_AFTER_S, Rank
from . import limits
from .arrivals import Arrival
from .rendezvous import Rendezvous

# Times from different agents may be this far off: agents read once a second, and batches take time to arrive.
_TIMING_SLACK_S = 2.0
_ROW_BITS = 24
# A rank that cannot reach its store yet may wait this long to be placed. The store's host may be slow to start.
_DOUBT_S = 120.0
# Once a rank has joined, so has the store's host. Its agent may need this long to reconnect.
_DOUBT_ONCE_JOINED_S = 10.0
_MAX_SPELLINGS = 64
# Hundreds of jobs may have one user, size and port. A process in doubt holds back only those that began nearest to it.
_MAX_POSSIBLE = 8


class _Deferral(NamedTuple):
    """A process that may belong to one of the `possible` attempts, or to none. Its agent is asked to repeat it."""

    arrival: Arrival  # the latest
    since: float
    possible: list["Attempt"]


@dataclass(eq=False)
class Attempt:
    """One launch of a job, from its start to its end or restart."""

    job: Job
    launch: str
    born_at: float
    received_at: float
    name: str = ""
    user: str = ""
    tenant: str = ""
    rendezvous: Rendezvous = field(default_factory=Rendezvous)
    meetings: set[int] = field(default_factory=set)  # one for each way in which its ranks spell the launch
    spellings: set[tuple[str, str]] = field(default_factory=set)  # likewise: its ranks' own keys and launches
    hints: set[int | str] = field(default_factory=set)  # what `Attempts` finds it by, besides its key
    first_key: str = ""  # in a retry on a new port, the key made from that port. It stands for no later job.
    after: float = -math.inf  # a retry comes after this turn, even in the same processes
    is_retried: bool = False
    # By rank; after an analyzer restart, this may list ranks that `job` lacks.
    processes: dict[int, int] = field(default_factory=dict)
    runs: set[str] = field(default_factory=set)
    first_death_at: float | None = None
    serial: int = field(default_factory=itertools.count().__next__)
    closed: bool = False  # the attempt has ended, and `job` has dropped its ranks

    @property
    def turn(self) -> float:
        """Return a time by which attempts sort in the order of their launches."""
        return max(self.born_at, self.after)

    @property
    def over(self) -> bool:
        ranks = self.job.rank_table
        if not self.processes:  # no rank has a ring yet
            return all(rank.dead for rank in self.job.latecomers.values())
        return self.closed or (len(ranks) >= len(self.processes) and bool(ranks.gone.all()))


class Attempts:
    """All the attempts that the analyzer tracks, indexed by job key and by process."""

    def __init__(self) -> None:
        self.hosts = weakref.WeakValueDictionary[str, Hardware]()  # an entry lives as long as a rank on that host
        self._by_key: dict[str, list[Attempt]] = {}
        self._by_process: dict[int, tuple[Attempt, int]] = {}
        self._by_hint: dict[int | str, dict[Attempt, None]] = {}  # by terms, meeting, or any rank's key
        self._deferred: dict[int, _Deferral] = {}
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
        self._unlist(attempt)
        for hint in attempt.hints:
            del self._by_hint[hint][attempt]
            if not self._by_hint[hint]:
                del self._by_hint[hint]
        for process in attempt.processes.values():
            del self._by_process[process]
            self._rows.pop(process, None)
        self._by_serial.pop(attempt.serial, None)
        self._count -= 1

    def place(self, process: int, arrival: Arrival) -> Attempt | None:
        """Add a new process to the attempt that it fits best, or to a new attempt, and return that attempt.

        Return None while it is too early to tell.
        """
        for candidates in self._candidates(arrival):
            fitting = [attempt for attempt in candidates if _fits(arrival, attempt)]
            same = (attempt for attempt in fitting if _is_same_launch(arrival, attempt))
            if attempt := min(same, key=lambda attempt: abs(attempt.born_at - arrival.born_at), default=None):
                break
        if attempt is None and self._defer(process, arrival, fitting):
            return None
        attempt = attempt or self.open(arrival)
        if not attempt.processes:
            if attempt.rendezvous.terms != arrival.rendezvous.terms:  # a ring knows better than a starter
                attempt.rendezvous = Rendezvous(arrival.rendezvous.terms)
            # A starter that has ended is now only a rank that is missing.
            attempt.job.latecomers = {number: one for number, one in attempt.job.latecomers.items() if not one.dead}
        attempt.processes[arrival.number] = process
        attempt.born_at = min(attempt.born_at, arrival.born_at)
        self._by_process[process] = attempt, arrival.number
        return attempt

    def awaiting(self, starter: Arrival, host: str, pid: int) -> Attempt | None:
        """Return the attempt that a process with no ring is expected to join, if any."""
        for attempt in itertools.chain(*self._candidates(starter)):
            known = attempt.job.latecomers.get(starter.number)
            is_another = not attempt.processes and not (known and (known.host, known.pid) == (host, pid))
            if not is_another and _fits(starter, attempt) and _is_same_launch(starter, attempt) and not attempt.over:
                return attempt
        return None

    def seeking(self, meeting: int, tenant: str) -> list[Attempt]:
        """Return the latest running attempt, if any, that a tenant's process with this meeting may be late for."""
        theirs = (one for one in self._by_hint.get(meeting, ()) if not (tenant and one.tenant) or one.tenant == tenant)
        return [one for one in theirs if one.processes and not one.over][-1:]

    def open(self, first: Arrival) -> Attempt:
        """Start a new attempt for its first process."""
        limit = limits.MAX_ATTEMPTS
        if self._count >= limit and sum(not other.over for other in self) >= limit:
            raise limits.NoRoom(f"this analyzer tracks {limit} jobs already")
        retried, respelled = self._retried_by(first), self._respelled_by(first)
        earlier = retried if retried and first.has_port_key else respelled
        key = earlier.job.key if earlier else first.key
        # This number stands until the database assigns one.
        number = max((other.job.attempt + 1 for other in self.of_job(key)), default=0)
        attempt = Attempt(Job(key, number), first.launch, first.born_at, first.received_at)
        attempt.job.one_host = True  # until a rank says otherwise
        if retried:
            retried.is_retried, attempt.after = True, math.nextafter(retried.turn, math.inf)
            attempt.first_key = first.key if first.has_port_key else ""
        self.add(attempt)
        return attempt

    def learn(self, attempt: Attempt, arrival: Arrival) -> None:
        """Note how one of an attempt's processes spells its launch, so that others who spell it so are matched."""
        attempt.rendezvous.learn(arrival.rendezvous)
        attempt.tenant = attempt.tenant or arrival.tenant
        if arrival.meeting and len(attempt.meetings) < _MAX_SPELLINGS:
            attempt.meetings.add(arrival.meeting)
        if len(attempt.spellings) < _MAX_SPELLINGS:
            attempt.spellings.add((arrival.key, arrival.launch))
        hints: list[int | str] = [attempt.rendezvous.terms, arrival.meeting * (arrival.meeting in attempt.meetings)]
        hints += [arrival.key] if len(attempt.spellings) < _MAX_SPELLINGS else []
        for hint in filter(None, hints):
            attempt.hints.add(hint)
            self._by_hint.setdefault(hint, {})[attempt] = None

    def rename(self, attempt: Attempt, key: str, launch: str) -> None:
        """Give an attempt the key and launch that it was stored with, when another of its ranks was heard first."""
        self._unlist(attempt)
        attempt.job.key, attempt.launch = key, launch
        self._by_key.setdefault(key, []).append(attempt)

    def unplaced(self, now: float) -> list[int]:
        """Return the processes that agents must report again in full, and forget those that are no longer in doubt."""
        processes = list(self._deferred)
        for deferral in self._deferred.values():
            for attempt in deferral.possible:
                attempt.job.unplaced.clear()
        self._deferred = {
            process: one for process, one in self._deferred.items() if now - one.arrival.received_at <= STALE_AFTER_S
        }
        for process, deferral in self._deferred.items():
            for attempt in deferral.possible if process not in self._by_process else ():
                attempt.job.unplaced.add(deferral.arrival.number)
        return processes

    def _candidates(self, arrival: Arrival) -> tuple[Iterable[Attempt], Iterable[Attempt]]:
        """Return the few attempts that share a process's spelling, and then all that share its terms."""
        spelled = itertools.chain(self.of_job(arrival.key), self._by_hint.get(arrival.meeting, ()))
        return spelled, self._by_hint.get(arrival.rendezvous.terms, ())

    def _defer(self, process: int, arrival: Arrival, fitting: list[Attempt]) -> bool:
        """Return whether to wait for more evidence, because the process may prove to be of one of these attempts."""
        alike = (one for one in fitting if one.rendezvous.may_prove_same(arrival.rendezvous))
        nearest = heapq.nsmallest(_MAX_POSSIBLE, alike, key=lambda one: abs(one.born_at - arrival.born_at))
        possible = [one for one in nearest if not one.over]
        earlier = self._deferred.get(process)
        since = earlier.since if earlier and earlier.arrival.joined == arrival.joined else arrival.received_at
        is_due = arrival.received_at - since >= (_DOUBT_ONCE_JOINED_S if arrival.joined else _DOUBT_S)
        if is_due or not possible or arrival.dead_at is not None or len(self._deferred) >= limits.MAX_TRACKED_RANKS:
            return False
        for attempt in earlier.possible if earlier else ():
            attempt.job.unplaced.discard(arrival.number)
        for attempt in possible:
            attempt.job.unplaced.add(arrival.number)
        self._deferred[process] = _Deferral(arrival, since, possible)
        return True

    def _retried_by(self, first: Arrival) -> Attempt | None:
        earlier = (found[0] for found in map(self.find, first.follows) if found)
        return next((one for one in earlier if not one.is_retried and _has_same_owner(first, one)), None)

    def _respelled_by(self, first: Arrival) -> Attempt | None:
        """Return an earlier attempt in which a rank had this process's key, although the job got another rank's."""
        earlier = reversed(self._by_hint.get(first.key, {}))
        return next((one for one in earlier if first.key != one.first_key and _has_same_owner(first, one)), None)

    def _unlist(self, attempt: Attempt) -> None:
        self._by_key[attempt.job.key].remove(attempt)
        if not self._by_key[attempt.job.key]:
            del self._by_key[attempt.job.key]


def _has_same_owner(arrival: Arrival, attempt: Attempt) -> bool:
    return arrival.user == attempt.user and arrival.may_be_of(attempt.tenant)


def _is_same_launch(arrival: Arrival, attempt: Attempt) -> bool:
    spelling = arrival.key, arrival.launch
    if spelling == (attempt.job.key, attempt.launch) or spelling in attempt.spellings:
        return True
    # A script may join at another address than the one that its launcher gave it.
    was_starting = not attempt.processes and arrival.meeting in attempt.meetings
    return was_starting or attempt.rendezvous.is_same(arrival.rendezvous)


def _fits(rank: Arrival, attempt: Attempt) -> bool:
    if rank.number in attempt.processes or not rank.may_be_of(attempt.tenant):
        return False
    too_late = attempt.first_death_at is not None and rank.born_at > attempt.first_death_at + _TIMING_SLACK_S
    too_early = rank.dead_at is not None and rank.dead_at < attempt.born_at - _TIMING_SLACK_S
    ended = attempt.closed and rank.dead_at is None if attempt.processes else attempt.over
    return not (ended or too_late or too_early)
