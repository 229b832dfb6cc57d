"""Adds to each rank's identity what its ring cannot say: which host its store is on, and which launch it retries.

A retry is a launch whose driver has just seen one fail, as in a loop around `mp.spawn`. Launches that run side by side
are no retries, nor is one that follows a success.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ccld_proto.v1 import telemetry_pb2 as wire

from .. import proc
from .rank import Rank
from .rendezvous import Locator

# A driver may wait before it retries. A process that starts later than this was probably started by a person.
_RETRY_WITHIN_S = 60.0
# The agent may learn of a death this long after it.
_DEATH_SEEN_WITHIN_S = 1.5
_MAX_FOLLOWED = 8
# Of each report. A user can make tables of sockets so long that reading them all would hold up the host's other jobs.
_LOCATING_S = 0.25


@dataclass(slots=True)
class _Known:
    parent: proc.Process | None
    process: int = 0
    follows: Sequence[int] = ()
    spelled: wire.Rendezvous = field(default_factory=wire.Rendezvous)
    locator: Locator = field(default_factory=Locator)
    given: wire.Identity | None = None  # the completed identity


class Launches:
    def __init__(self, *, own_agent: bool) -> None:
        self._own_agent = own_agent
        self._known: dict[Rank, _Known] = {}

    def complete(self, ranks: Sequence[Rank], now: float) -> None:
        """Replace the identity of each rank of which more is known than before."""
        self._known = {rank: self._known.get(rank) or _Known(_parent(rank)) for rank in ranks if rank.identity}
        failed: list[list[Rank]] | None = None
        for rank, known in self._known.items():
            if (identity := rank.identity) is None:
                continue
            if not known.process:
                failed = self._failed_launches() if failed is None else failed
                earlier = (ended for ended in failed if self._is_retry(rank, ended, now))
                known.follows = [ended[0].process for ended in earlier][:_MAX_FOLLOWED]
            elif known.process != rank.process:  # it has joined another world, as in a restart inside the process
                known.follows = [known.process]
            if identity is not known.given:
                known.process, known.spelled = rank.process, identity.rendezvous
            before, pids = known.locator.found, [rank.pid] if rank.writer and not rank.foreign else []
            joined = rank.dead or (len(rank.communicators) > 0 and not rank.header["joining"])
            network, hurried = int(rank.header["net_namespace"]), time.monotonic() - now > _LOCATING_S
            known.locator.update(known.spelled, pids, network, now, last=joined, hurried=hurried)
            if identity is not known.given or known.locator.found is not before:
                rank.identity = known.given = self._completed(identity, known)

    def _completed(self, identity: wire.Identity, known: _Known) -> wire.Identity:
        completed = wire.Identity()
        completed.CopyFrom(identity)
        completed.rendezvous.CopyFrom(known.locator.found)
        completed.follows[:], completed.own_agent = known.follows, self._own_agent
        return completed

    def _failed_launches(self) -> list[list[Rank]]:
        """Return this host's ranks of each launch that has failed, the latest first."""
        launches = defaultdict(list)
        for rank in self._known:
            if rank.identity is not None:
                launches[rank.identity.rendezvous.terms].append(rank)
        over = (ranks for ranks in launches.values() if all(rank.dead for rank in ranks))
        failed = [ranks for ranks in over if not all(rank.exited_cleanly for rank in ranks)]
        return sorted(failed, key=_ended_at, reverse=True)

    def _is_retry(self, rank: Rank, failed: list[Rank], now: float) -> bool:
        joined_at, stat = now - rank.age_ns() / 1e9, proc.read_stat(rank.pid) if rank.writer else None
        started_at = now - proc.age_s(stat) if stat else joined_at
        failed_at, ended_at = min(one.liveness_at for one in failed), _ended_at(failed)
        # A process that started before the failure ran beside that launch, however late it joins.
        in_time = failed_at - _DEATH_SEEN_WITHIN_S <= started_at <= ended_at + _RETRY_WITHIN_S
        return (
            in_time
            and ended_at - _DEATH_SEEN_WITHIN_S <= joined_at
            and any(self._came_before(one, rank) for one in failed)
        )

    def _came_before(self, one: Rank, other: Rank) -> bool:
        """Return whether one driver started both ranks, with the same program, and started `one` first."""
        if not (one.identity and other.identity) or one.header["opened_ns"] >= other.header["opened_ns"]:
            return False
        parent = self._known[one].parent
        same_run = bool(one.identity.run) and one.identity.run == other.identity.run
        same_driver = same_run or (parent is not None and parent == self._known[other].parent)
        return same_driver and (one.ring.owner, one.identity.name) == (other.ring.owner, other.identity.name)


def _parent(rank: Rank) -> proc.Process | None:
    stat = proc.read_stat(rank.pid) if rank.writer and not rank.foreign else None
    return proc.describe(stat.parent) if stat else None


def _ended_at(ranks: list[Rank]) -> float:
    return max(rank.liveness_at for rank in ranks)
