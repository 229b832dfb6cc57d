"""Applies what agents report of starters: the processes that were launched as ranks, and have no ring yet.

They become an attempt only once every rank of a launch is overdue, so a stray process never becomes a job.
"""

import contextlib
import math
from collections import defaultdict
from typing import NamedTuple

from ccld_proto.v1 import telemetry_pb2 as wire

from ..state.ranks import STALE_AFTER_S, Liveness, Ranks
from . import limits
from .answers import apply_examination
from .arrivals import Arrival
from .attempts import Attempt, Attempts
from .updates import apply_launch, is_valid


class _Waiting(NamedTuple):
    """An overdue starter that belongs to no attempt yet."""

    reported: wire.Starter
    host: str
    arrival: Arrival


class Starts:
    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._waiting: dict[tuple[str, int], _Waiting] = {}  # by host and pid

    def take(self, reported: wire.Starter, host: str, now: float) -> None:
        identity = reported.identity
        if not (is_valid(identity) and identity.world_size and identity.rendezvous.terms):
            return
        arrival = Arrival.of(identity, now - identity.age_ns / 1e9, now)
        self._waiting.pop((host, identity.pid), None)
        if attempt := self._attempts.awaiting(arrival, host, identity.pid):
            self._attempts.learn(attempt, arrival)
            if not (attempt.processes and reported.ended):
                _apply(attempt, reported, now)
        elif reported.overdue and not reported.ended and len(self._waiting) < limits.MAX_TRACKED_RANKS:
            copy = wire.Starter()  # a part of a batch would keep the whole batch in memory
            copy.CopyFrom(reported)
            self._waiting[host, identity.pid] = _Waiting(copy, host, arrival)

    def settle(self, now: float) -> None:
        """Make an attempt of each launch whose ranks are all waiting here."""
        self._waiting = {at: one for at, one in self._waiting.items() if now - one.arrival.received_at <= STALE_AFTER_S}
        by_terms = defaultdict(list)
        for one in self._waiting.values():
            by_terms[one.arrival.rendezvous.terms].append(one)
        for alike in by_terms.values():
            if len(alike) >= (size := alike[0].reported.identity.world_size):
                for launch in _launches(alike):
                    if launch.keys() == set(range(size)):
                        with contextlib.suppress(limits.NoRoom):
                            self._open(launch)

    def _open(self, launch: dict[int, _Waiting]) -> None:
        attempt, table = self._attempts.open(launch[0].arrival), Ranks()
        for number, (reported, host, arrival) in sorted(launch.items()):
            del self._waiting[host, reported.identity.pid]
            rank = attempt.job.latecomers[number] = table.add(number, host, reported.identity.pid)
            rank.quiet_s, rank.is_quiet, rank.answers_requests, rank.born_at = math.inf, True, True, arrival.born_at
            self._attempts.learn(attempt, arrival)
            apply_launch(self._attempts, attempt, reported.identity)
            _apply(attempt, reported, arrival.received_at)


def _launches(alike: list[_Waiting]) -> list[dict[int, _Waiting]]:
    """Group starters by where they meet, and then by rank. Those on a store's host go first, as they know its names."""
    groups: list[tuple[Arrival, dict[int, _Waiting]]] = []
    for one in sorted(alike, key=lambda one: (not one.arrival.rendezvous.home, -one.arrival.born_at)):
        number = one.arrival.number
        for first, launch in groups:
            if number not in launch and first.is_launched_with(one.arrival):
                launch[number] = one
                break
        else:
            groups.append((one.arrival, {number: one}))
    return [launch for _, launch in groups]


def _apply(attempt: Attempt, reported: wire.Starter, now: float) -> None:
    rank = attempt.job.latecomers.get(reported.identity.rank)
    if rank is None or rank.dead or rank.pid != reported.identity.pid:
        return
    liveness = Liveness.DEAD if reported.ended else Liveness.STOPPED if reported.stopped else Liveness.ALIVE
    if liveness is not rank.liveness:
        rank.liveness, rank.liveness_at = liveness, now
    rank.received_at, attempt.received_at = now, max(attempt.received_at, now)
    if reported.HasField("examination"):
        apply_examination(rank, reported.examination, now)
