"""Builds the job's state from the evidence, as ingest does from telemetry."""

import functools
from collections import defaultdict
from signal import SIGABRT, SIGTERM

import numpy as np

from ..state.agreement import Divergence
from ..state.job import DEFAULT_HANG_AFTER_S, Coverage, Job
from ..state.members import Exchanges, peer_keys
from ..state.operations import PENDING, RECEIVE, SEND, function_code
from ..state.ranks import Communicator, Ending, Liveness, Member, Rank
from ..state.standstills import add_standstills
from ._standing import Standing, settle_starts, standings
from .collectives import ROOTED, first_difference
from .evidence import MAX_RANKS, WORLD, Death, Evidence, Group, LinkTrouble, Position, Process

NOW = 10_000.0
UNNAMED = "a group that the files do not name"
# Files tell no lengths of time. These put a wait beyond the engine's patience, and one that failed beyond --hang-after.
_WAITED_S, _FAILED_AFTER_S = DEFAULT_HANG_AFTER_S / 5, 2 * DEFAULT_HANG_AFTER_S
_DEATHS_APART_S = 2.0


class State:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.job = evidence, Job(evidence.job or "", evidence.attempt, evidence.world_size)
        self.job.coverage = Coverage._make(False for _ in Coverage._fields)
        self.waiting: set[int] = set()  # ranks that were in an operation, even one that the files do not name
        self.seen_whole: set[str] = set()  # groups whose hang no unknown member and no unseen argument can explain
        self.strangers: dict[int, Process] = {}  # processes whose rank no file tells, by a number of ours
        self._pending: list[tuple[Member, dict[str, int]]] = []
        self._exchanges: dict[tuple[int, int], list[int]] = defaultdict(lambda: [0] * len(Exchanges._fields))
        everywhere = [at for g in evidence.groups.values() for at in (*g.positions.values(), *g.unranked.values())]
        self.failed = any(at.failed is not None for at in everywhere)
        self.stood_still = self.failed or any(at.waited_s for at in everywhere)
        self.dead = {rank: death for rank, one in evidence.processes.items() if (death := self._own_death(one))}
        self._build()

    def rank(self, number: int) -> Rank:
        if number not in self.job.ranks:
            process = self.strangers.get(number) or self.evidence.processes.get(number) or Process(number)
            rank = self.job.add_rank(number, process.host, process.pid)
            rank.received_at, rank.quiet_s, rank.is_quiet = NOW, _FAILED_AFTER_S if self.failed else _WAITED_S, True
        return self.job.ranks[number]

    def stranger(self, host: str | None = None) -> Rank:
        number = MAX_RANKS + 2 * len(self.strangers)  # not adjacent, or they would be listed as a range
        self.strangers[number] = Process(number, host)
        return self.rank(number)

    @functools.cached_property
    def size(self) -> int:
        """At least."""
        listed = (
            rank for group in self.evidence.groups.values() for rank in (*group.members.values(), *group.positions)
        )
        return max(self.evidence.world_size or 0, max((*self.evidence.processes, *listed), default=-1) + 1)

    def _own_death(self, process: Process) -> Death | None:
        death = process.death
        if death is None or death.secondary or death.unsure or (death.exit_code == 0 and not death.exception):
            return None
        # gloo aborts the rank that is sent too much, which is seldom the odd one.
        sizes_differ = any(error.trouble is LinkTrouble.SIZE_MISMATCH for error in self.evidence.link_errors)
        return None if sizes_differ and death.signal == SIGABRT else death

    def _build(self) -> None:
        evidence, groups = self.evidence, []
        for number in sorted(evidence.processes):
            self.rank(number)
        for group in evidence.groups.values():
            positions = group.positions | {self.stranger().number: at for at in group.unranked.values()}
            groups.append((group, positions, standings(group, positions)))
        if evidence.still_running:
            for standing in (standing for _, _, members in groups for standing in members):
                standing.completed, standing.transfers = standing.enqueued, []
        settle_starts([members for _, _, members in groups])
        for group, positions, members in groups:
            self._add_group(group, positions, members)
        vague = {
            rank
            for _, positions, _ in groups
            for rank, at in positions.items()
            if at.failed is not None or (at.in_collective and not evidence.still_running)
        }
        vague |= {rank for rank, process in evidence.processes.items() if process.joining is not None}
        for number in sorted(vague - self.dead.keys() - {member.rank.number for member, _ in self._pending}):
            # The other member, of which nothing is known, is whoever it waited for.
            member = self._join(number, self._add_communicator(2, UNNAMED, False), 0)
            member.calls = member.submitted = member.started = 1
            self._hold(member, function=0, call=1, sequence=1, started=True)
        self._come_to_rest()
        self._add_deaths()
        self._add_doubts()

    def _add_communicator(self, size: int, name: str, on_gpu: bool) -> Communicator:
        return self.job.add_communicator(len(self.job.communicators), size, name, on_gpu)

    def _join(self, number: int, communicator: Communicator, local_rank: int) -> Member:
        return self.job.join(self.rank(number), communicator.id, communicator, local_rank)

    def _add_group(self, group: Group, positions: dict[int, Position], members: list[Standing]) -> None:
        odd = first_difference(positions)
        if not (odd or any(member.unfinished or member.transfers for member in members)):
            return
        ranks = {*group.members.values(), *positions}
        dead = self.dead.keys() if group.key == WORLD else self.dead.keys() & ranks
        known = sorted({member.rank for member in members} | dead)
        local_ranks = (*group.members, *group.unranked)
        size = group.size or (self.size if group.key == WORLD else max(local_ranks, default=0) + 1)
        size = max(size, len(known), 1 if group.size else 2)
        label = group.name or ("default_pg" if group.key == WORLD else _label(group.key))
        sized = group.size or (group.key == WORLD and self.evidence.world_size)
        # No file tells a root, and gloo's dumps do not tell an operation that failed from one that finished.
        if sized and size == len(members) and group.on_gpu and not any(one.function in ROOTED for one in members):
            self.seen_whole.add(label)
        # One place stands for all unknown members, unless they have to be counted for a majority.
        communicator = self._add_communicator(size if odd else min(size, len(known) + 1), label, group.on_gpu)
        joined = {rank: self._join(rank, communicator, local) for local, rank in enumerate(known)}
        for rank in dead:
            joined[rank].calls = joined[rank].settled_call = min(member.completed for member in members)
        for standing in members:
            self._place(joined[standing.rank], standing)
        self._add_transfers(group, joined, members, size)
        if odd:
            number, made = odd
            for standing in (one for one in members if one.position.completed is None):
                joined[standing.rank].settled_call = min(standing.completed, number - 1)
            local = [[joined[rank].local_rank for rank in side if rank in joined] for side in made.values()]
            divergence = Divergence(number - 1, number, local, NOW, number, first=(number, list(made)))
            communicator.divergences.append(divergence)
            communicator.table.diverged[communicator.row] = True

    def _place(self, member: Member, standing: Standing) -> None:
        alive, first = standing.rank not in self.dead, standing.completed + 1
        member.calls = member.submitted = standing.enqueued
        member.completed = member.settled_call = standing.completed
        member.started = standing.completed + (standing.started and alive)
        if not standing.group.on_gpu and alive:
            member.started = standing.enqueued
        if standing.unfinished and alive:
            function = function_code(standing.function)
            self._hold(member, function=function, call=first, sequence=first, started=standing.started)

    def _add_transfers(self, group: Group, joined: dict[int, Member], members: list[Standing], size: int) -> None:
        numbers: dict[tuple[int, int], int] = {}  # the two ends count differently, and have to agree here
        for standing in (one for one in members if one.rank not in self.dead):
            member = joined[standing.rank]
            for transfer in standing.transfers:
                peer = joined.get(group.members.get(transfer.peer, -1)) if transfer.peer is not None else None
                if transfer.peer is None and group.size == len(joined) == 2:
                    peer = member.communicator.members[1 - member.local_rank]
                other = peer.local_rank if peer else size
                ends = (member.local_rank, other) if transfer.sending else (other, member.local_rank)
                number, way = numbers.setdefault(ends, max(transfer.number, 1)), 0 if transfer.sending else 1
                started = bool(transfer.started)
                self._hold(member, function=(SEND, RECEIVE)[way], peer=other, sequence=number, started=started)
                if peer:
                    self._exchanges[member.row, other][way::2] = number, number * started

    def _hold(self, member: Member, **fields: int) -> None:
        self._pending.append((member, {"peer": -1, "communicator": member.number, **fields}))
        if fields["started"]:
            self.waiting.add(member.rank.number)

    def _come_to_rest(self) -> None:
        rows = np.zeros(len(self._pending), PENDING)
        for name in PENDING.names or ():
            rows[name] = [fields.get(name, 0) for _, fields in self._pending]
        members = np.array([member.row for member, _ in self._pending], int)
        add_standstills(self.job, np.arange(len(self.job.ranks)), members, rows)
        if pairs := sorted(self._exchanges):
            peers = self.job.member_table.peers
            peers.insert(peer_keys(*np.array(pairs).T))
            peers.counts[:] = [self._exchanges[pair] for pair in pairs]

    def _add_deaths(self) -> None:
        """The rest are left as they were before they were ended, so that the engine sees what they waited for."""
        if not self.dead:
            return
        orders = sorted({death.order for death in self.dead.values()})
        for number, process in self.evidence.processes.items():
            rank, death = self.rank(number), self.dead.get(number)
            if death:
                rank.liveness_at = NOW - (len(orders) - orders.index(death.order) + 1) * _DEATHS_APART_S
                rank.signal, rank.exit_code, rank.exception = death.signal, death.exit_code, death.exception
                rank.ending = Ending.EXCEPTION if death.exception else Ending.EXIT if death.exit_code else Ending.ABRUPT
            elif process.death and process.death.secondary and number not in self.waiting:
                rank.liveness_at, rank.signal = NOW, SIGTERM
            else:
                continue
            rank.liveness, rank.quiet_s = Liveness.DEAD, 0.0

    def _add_doubts(self) -> None:
        """A rank that seems to wait for nobody may wait unseen, if there is another such rank to wait for."""
        evidence = self.evidence
        free = self.size - len(self.waiting - self.strangers.keys())
        waited_in = {member.communicator.label for member, _ in self._pending}
        several = len(waited_in) > 1 or any(group.size and group.size < self.size for group in evidence.groups.values())
        on_host = {member.rank.number for member, _ in self._pending if not member.communicator.gpu_clock}
        for number, process in evidence.processes.items():
            hides = (process.may_wait_unseen or (several and not process.dumped)) and free > 1
            hides |= process.may_wait_unseen and evidence.world_size is None  # there may be ranks that left no dump
            self.rank(number).unconfirmed = number not in self.dead and (hides or number in on_host)


def _label(key: str) -> str:
    kind, colon, rest = key.partition(":")
    return f"group {key[:16]}" if not colon else f"communicator {rest[:18]}" if kind == "ras" else UNNAMED
