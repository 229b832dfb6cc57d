"""Adds waits for the creation of a group or a connection, and guesses whom a wait needs when it names no rank."""

import itertools
from collections import defaultdict

from ....state.columns import Column, marked
from ....state.ranks import Rank, unheard
from .graph import Graph, Wait


def add_joins(graph: Graph, resting: Column) -> None:
    job, table = graph.job, graph.job.rank_table
    joiners: dict[tuple[int, tuple[range, ...]], list[Rank]] = defaultdict(list)
    for rank in table.at(resting & ~table.dead & (table.joining | table.calling)):
        if rank.joining or rank.joining_with:
            joiners[rank.joins if rank.joining else 0, rank.joining_with].append(rank)
    waits, joins, ringless = [], table.joins.tolist() if joiners else [], dict(job.latecomers)
    for (count, ranges), holders in joiners.items():
        # Every rank creates every group, in one order. A first use has no such count.
        name = "init_process_group" if count == 1 else "the creation of a group" if count else "a first connection"
        wait = Wait(None, f"join:{count}:{ranges}", name, holders=holders, joining=True)
        world = range(job.world_size or max(job.ranks) + 1)
        inside = set(holders)
        for number in itertools.islice(itertools.chain(*ranges), len(world)) if ranges else world:
            if (member := job.ranks.get(number)) is None:
                if number in job.unplaced:
                    continue
                if count == 1:
                    wait.absent.append(ringless.get(number) or ringless.setdefault(number, unheard(number)))
                else:
                    wait.unknown += 1
            elif joins[member.row] < count if count else member not in inside:
                wait.absent.append(member)
        wait.unknown += 0 if wait.absent else len(job.unplaced)
        waits.append(wait)
    if waits:
        graph.add(waits, blocked=True)


def add_guesses(graph: Graph, now: float, resting: Column) -> None:
    """Point each wait that names no rank, such as a receive from any rank, at the ranks that are not waiting."""
    ranks, members, waits = graph.job.rank_table, graph.job.member_table, graph.waits
    # NCCL connects to a peer at the first transfer, before it says which.
    if connecting := ranks.at(resting & ranks.calling & ~ranks.dead & ~graph.holders[: len(ranks)]):
        connection = Wait(None, "connection", "the first connection to a peer", holders=connecting, joining=True)
        graph.add([connection], blocked=False)
    vague = graph.select((waits.lacking == 0) & (waits.unknown == 0) & ((waits.communicator < 0) | waits.from_anyone))
    if not vague:
        return
    free, moving = ~graph.holders[: len(ranks)], ~ranks.is_quiet & ~ranks.silent(now)
    for wait in vague:
        if wait.communicator:
            others = marked(graph.rows(member.rank for member in wait.communicator.members.values()), len(ranks))
        elif wait.anchor == "connection":
            own = marked(graph.rows(wait.holders), len(ranks) + 1)[members.rank]
            shared = marked(members.communicator[own], len(graph.job.communicator_table))
            others = marked(members.rank[shared[members.communicator]], len(ranks) + 1)[:-1]
        else:  # NCCL splits a group off with all of the world's ranks
            others = ranks.joins < wait.holders[0].joins
        wait.guessed = waits.guessed[wait.row] = True
        # While any candidate still makes calls, it may be about to arrive.
        if not (others & free & moving).any():
            wait.absent = sorted(ranks.at(others & free), key=lambda rank: rank.number)
    graph.add_missing([(wait.row, wait.absent) for wait in vague])
