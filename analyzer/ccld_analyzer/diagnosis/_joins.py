"""Waits that no operation shows: for a world, a group or a connection that is being made, and for any sender."""

import itertools
import math
from collections import defaultdict

import networkx

from ..state._job import Job, Rank
from ._wait import Wait


def add_joins(graph: networkx.DiGraph, job: Job, resting: list[Rank]) -> None:
    joiners: dict[tuple[int, tuple[range, ...]], list[Rank]] = defaultdict(list)
    for rank in resting:
        if not rank.dead and (rank.joining or (rank.calling and rank.joining_with)):
            joiners[rank.joins if rank.joining else 0, rank.joining_with].append(rank)
    for (count, ranges), holders in joiners.items():
        # Every rank creates every group, in one order. A first use has no such count.
        name = "init_process_group" if count == 1 else "the creation of a group" if count else "a first connection"
        wait = Wait(None, f"join:{count}:{ranges}", name, holders=holders, blocked=set(holders), joining=True)
        world = range(job.world_size or max(job.ranks) + 1)
        inside = set(holders)
        for number in itertools.chain(*(part[: len(world)] for part in ranges)) if ranges else world:
            if (member := job.ranks.get(number)) is None:
                if count == 1:
                    wait.absent.append(job.latecomers.get(number) or Rank(number, heard_at=-math.inf))
                else:
                    wait.unknown += 1
            elif member.joins < count if count else member not in inside:
                wait.absent.append(member)
        graph.add_edges_from((rank, wait) for rank in holders)
        graph.add_edges_from((wait, rank) for rank in wait.absent)


def add_guesses(graph: networkx.DiGraph, job: Job, now: float, resting: list[Rank]) -> None:
    """Where a wait does not say whom it needs, it needs one of the ranks that are not waiting themselves."""

    def is_free(rank: Rank) -> bool:
        return not (rank in graph and graph.out_degree(rank))

    # NCCL connects to a peer at the first transfer, before it says which.
    if connecting := [rank for rank in resting if rank.calling and not rank.dead and is_free(rank)]:
        wait = Wait(None, "connection", "the first connection to a peer", holders=connecting, joining=True)
        graph.add_edges_from((rank, wait) for rank in connecting)
    for wait in [node for node in graph if isinstance(node, Wait) and not graph.out_degree(node) and not node.unknown]:
        if wait.operation is None and wait.anchor == "connection":
            shared = {member.communicator for rank in wait.holders for member in rank.members.values()}
            others = {member.rank for communicator in shared for member in communicator.members.values()}
        elif wait.operation is None:  # NCCL splits a group off with all of the world's ranks
            others = {rank for rank in job.ranks.values() if rank.joins < wait.holders[0].joins}
        elif wait.communicator and wait.operation.function == "recv" and wait.operation.peer < 0:
            others = {member.rank for member in wait.communicator.members.values()}
        else:
            continue
        free = sorted(filter(is_free, others), key=lambda rank: rank.number)
        wait.guessed = True
        # While any of them moves, it may be the one.
        if all(rank.resting or rank.silent(now) for rank in free):
            wait.absent = free
            graph.add_edges_from((wait, rank) for rank in free)
