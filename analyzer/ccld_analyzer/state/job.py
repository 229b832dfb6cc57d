"""One attempt of a job: its ranks, its communicators, and who belongs to which."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .accounts import Accounts
from .agreement import FirstSeen
from .columns import Column
from .hardware import Gpu
from .long_pauses import LongPauses
from .members import Members
from .pause import LastPause
from .plans import Plans
from .points import IncompletePoints
from .ranks import NUMBERS_INDEXED, Communicator, Communicators, Member, Rank, Ranks
from .vitals import Flows

DEFAULT_HANG_AFTER_S = 300.0
# How many unmatched rows to keep for each member. The timings equal what an agent buffers while the analyzer is away.
# Fewer marks suffice: members sample calls by powers of two, so they soon share one.
_UNMATCHED_TIMINGS, _UNMATCHED_MARKS = 256, 128


class BrokenLink(NamedTuple):
    sender: Rank
    receiver: Rank
    evidence: str
    interface: str = ""
    addresses: tuple[str, str] = ("", "")


class Coverage(NamedTuple):
    """What the evidence behind a job's state can show. Agents show all of this, but dumps and logs do not."""

    has_timing: bool = True  # how long each rank has waited, and whether the job was paused
    has_every_call: bool = True  # so that a mismatch cannot go unseen
    has_byte_counts: bool = True  # without them, a call's size counts elements, and its data type may be unknown
    has_process_state: bool = True  # what each rank's process is doing now
    has_gpu_state: bool = True  # NVML's current readings, and not only past events
    has_every_death: bool = True  # without this, a rank is marked dead only if it is known to have failed by itself


class Job:
    def __init__(self, key: str, attempt: int = 0, world_size: int | None = None, local_world_size: int = 0) -> None:
        self.key, self.attempt, self.world_size = key, attempt, world_size
        self.hang_after_s = DEFAULT_HANG_AFTER_S
        self.local_world_size = local_world_size  # ranks on each host, according to the launcher; 0 if unknown
        self.one_host = False
        self.coverage = Coverage()
        self.broken_links: list[BrokenLink] = []  # links that a log reports as broken
        self.ranks: dict[int, Rank] = {}
        self.latecomers: dict[int, Rank] = {}  # launched ranks that have no ring yet
        self.unwatched: set[int] = set()  # launched ranks that will make no ring, and so may have joined
        self.unplaced: set[int] = set()  # ranks for which a process has a ring, but may be another job's
        self.communicators: dict[int, Communicator] = {}
        self.rank_table, self.member_table, self.communicator_table = Ranks(), Members(), Communicators()
        self.flow_table, self.plans, self.accounts = Flows(), Plans(), Accounts()
        self.timings = IncompletePoints(_UNMATCHED_TIMINGS)
        self.marks = IncompletePoints(_UNMATCHED_MARKS, keep_round=True)
        self.first_seen, self.pause = FirstSeen(), LastPause()
        self.long_pauses = LongPauses()
        self._hosts: dict[str | None, int] = {}
        self._vacated: list[int] = []  # rows of members that have left
        self._emptied: list[int] = []  # rows of communicators with no member left
        self._free: dict[int, list[int]] = defaultdict(list)  # reusable rows of communicators, by size

    def add_rank(self, number: int, host: str | None = None, pid: int | None = None, gpu: Gpu | None = None) -> Rank:
        rank = self.ranks[number] = self.rank_table.add(number, host, pid, gpu)
        self.rank_table.host[rank.row] = self._hosts.setdefault(host, len(self._hosts))
        self.latecomers.pop(number, None)
        self.unplaced.discard(number)
        return rank

    def has_room_for(self, size: int) -> bool:
        """Return whether a communicator of this size can reuse free rows."""
        return bool(self._free.get(size))

    def add_communicator(self, id: int, size: int, name: str = "", gpu_clock: bool = False) -> Communicator:
        table, members = self.communicator_table, self.member_table
        if self.has_room_for(size):
            row = self._free[size].pop()
        else:
            row, first = table.extend(1), members.extend(size)
            table.first[row], table.size[row] = first, size
            members.communicator[first:], members.local_rank[first:] = row, np.arange(size)
        communicator = self.communicators[id] = Communicator(table, row, id, size, gpu_clock)
        table.views[row : row + 1], table.gpu_clock[row], communicator.name = [communicator], gpu_clock, name
        return communicator

    def join(self, rank: Rank, number: int, communicator: Communicator, local_rank: int) -> Member:
        """Make a rank a member of a communicator. `number` is the rank's own number for it, and must be unused."""
        if earlier := communicator.members.get(local_rank):
            self._vacate(earlier)
        table, row = self.member_table, communicator.table.first.item(communicator.row) + local_rank
        member = Member(table, row, rank, communicator, local_rank, number)
        rank.members[number] = communicator.members[local_rank] = member
        table.rank[row], table.number[row] = rank.row, number
        self.rank_table.member[rank.row, number % NUMBERS_INDEXED] = row
        communicator.table.present[communicator.row] = len(communicator.members)
        return member

    def leave(self, rank: Rank, number: int) -> None:
        if member := rank.members.get(number):
            self._vacate(member)
            if not member.communicator.members:
                del self.communicators[member.communicator.id]
                self._emptied.append(member.communicator.row)

    def member_at(self, row: int) -> Member:
        table = self.member_table
        return self.communicator_table.views[int(table.communicator[row])].members[int(table.local_rank[row])]

    def members_of(self, ranks: Column, numbers: Column) -> Column:
        """Return members' rows, or -1, given ranks' rows and the ranks' own numbers for the communicators."""
        table = self.member_table
        if not len(table):
            return np.full(len(ranks), -1)
        rows = self.rank_table.member.ravel().take(ranks * NUMBERS_INDEXED + (numbers & NUMBERS_INDEXED - 1))
        rows = rows.astype(np.intp)
        if len(missed := np.flatnonzero((rows < 0) | (table.number.take(rows) != numbers))):
            searched = zip(self.rank_table.at(ranks[missed]), numbers[missed].tolist(), strict=True)
            rows[missed] = [member.row if (member := rank.members.get(number)) else -1 for rank, number in searched]
        return np.asarray(rows)

    def sweep(self) -> None:
        """Forget the peers of members that have left, and free the rows of communicators with no member left."""
        if self._vacated:
            peers = self.member_table.peers
            peers.remove(np.isin(peers.member, self._vacated))
            self._vacated = []
        if not self._emptied:
            return
        table, rows, self._emptied = self.communicator_table, np.array(self._emptied), []
        for awaiting in (self.timings, self.marks, self.first_seen, self.accounts):
            awaiting.forget(rows)
        for size, cohort in table.cohorts.items():
            cohort.release(np.flatnonzero(np.isin(cohort.communicator, rows[table.size[rows] == size])))
        table.cohorts = {size: cohort for size, cohort in table.cohorts.items() if cohort.communicator.max() >= 0}
        table.reset(rows, but=("first", "size"))
        for row, first, size in zip(rows.tolist(), table.first[rows].tolist(), table.size[rows].tolist(), strict=True):
            self.member_table.hash[first : first + size] = 0
            self._free[size].append(row)

    def dissolve(self) -> None:
        """Break the job's reference cycles, so that its columns are freed without waiting for the garbage collector."""
        for rank in self.ranks.values():
            rank.members.clear()
        for communicator in self.communicators.values():
            communicator.members.clear()
        for table in (self.rank_table, self.communicator_table, self.flow_table):
            table.views.clear()

    def _vacate(self, member: Member) -> None:
        rank, communicator, table = member.rank, member.communicator, self.member_table
        del rank.members[member.number], communicator.members[member.local_rank]
        communicator.table.present[communicator.row] = len(communicator.members)
        if self.rank_table.member[rank.row, member.number % NUMBERS_INDEXED] == member.row:
            self.rank_table.member[rank.row, member.number % NUMBERS_INDEXED] = -1
        table.reset(member.row, but=("communicator", "local_rank", "hash"))
        self._vacated.append(member.row)
        self.flow_table.close(rank, [key for key, flow in rank.flows.items() if flow.member == member.row])
