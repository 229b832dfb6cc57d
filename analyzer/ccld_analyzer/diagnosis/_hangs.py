"""Follows the waits to their ends, and judges what it finds there."""

from collections import defaultdict
from dataclasses import dataclass, field

import networkx

from ..state._job import Condition, Job, Liveness, Rank
from . import _hang_findings as findings
from ._deaths import first_to_die
from ._finding import Finding
from ._waits import Wait, unseen_calls, wait_graph

# In order of how much each says about the rank itself.
_CAUSES = ("exited", "frozen", "stalled", "device_stalled")


@dataclass
class _Ends:
    """Where one group of connected waits leads."""

    late: dict[str, list[Rank]] = field(default_factory=lambda: defaultdict(list))  # by cause
    doubtful: list[Rank] = field(default_factory=list)  # late, but possibly held by something out of sight
    dead: list[Rank] = field(default_factory=list)
    silent: list[Rank] = field(default_factory=list)
    cycle: list[Rank] = field(default_factory=list)
    opaque: bool = False  # inside a call, or in an operation that lacks nobody


def find_hangs(job: Job, now: float, patience_s: float) -> list[Finding]:
    graph = wait_graph(job, now)
    if _is_common_pause(job, [node for node in graph if isinstance(node, Wait)]):
        patience_s = job.hang_after_s
    parts = networkx.weakly_connected_components(graph)
    found = (_judge(job, graph.subgraph(part).copy(), now, patience_s) for part in parts if len(part) > 1)
    return [finding for finding in found if finding is not None]


def _judge(job: Job, graph: networkx.DiGraph, now: float, patience_s: float) -> Finding | None:
    waits = [node for node in graph if isinstance(node, Wait)]
    ends = _follow(graph, now, patience_s)

    def scene(ranks: list[Rank]) -> findings.Scene:
        direct = {wait for rank in ranks for wait in graph.predecessors(rank)} or set(waits)
        first = min(direct, key=lambda wait: (-round(_waited_s(wait)), wait.key[1], wait.anchor))
        waiting = [node for node in graph if isinstance(node, Rank) and graph.out_degree(node) and node not in ranks]
        return findings.Scene(job, now, patience_s, first, waiting, _waited_s(first))

    culprits, suspects = first_to_die(graph, ends.dead)
    if culprits:
        ends.late["exited"] = culprits
    if ends.late:
        cause = next(cause for cause in _CAUSES if cause in ends.late)
        causes = {rank: cause for cause, ranks in ends.late.items() for rank in ranks}
        return findings.not_entered(scene(ends.late[cause]), cause, causes)
    if suspects:
        return findings.not_entered(scene(suspects), "exited", dict.fromkeys(suspects, "exited"), convicted=False)
    if ends.doubtful:
        causes = dict.fromkeys(ends.doubtful, "unknown")
        return findings.not_entered(scene(ends.doubtful), "unknown", causes, convicted=False)
    if ends.silent or any(wait.unknown and wait.certain and _waited_s(wait) >= patience_s for wait in waits):
        return findings.telemetry_missing(scene(ends.silent), ends.silent)
    if ends.cycle:
        return findings.cycle(scene(ends.cycle), ends.cycle, [wait for wait in waits if wait.absent])
    # A large transfer, or a slow connection, looks just like this until it has gone on for far too long.
    stuck = [wait for wait in waits if wait.certain and len(wait.failed_on) < len(wait.holders)]
    if ends.opaque and any(_waited_s(wait) >= job.hang_after_s for wait in stuck):
        return findings.nobody_missing(scene([]))
    return None


def _follow(graph: networkx.DiGraph, now: float, patience_s: float) -> _Ends:
    ends = _Ends()
    for nodes in networkx.attracting_components(graph):
        ranks = [node for node in nodes if isinstance(node, Rank)]
        if len(nodes) > 1:
            if all(rank.quiet_s >= patience_s and not rank.dead for rank in ranks):
                ends.cycle += ranks
        elif not ranks:
            ends.opaque = True
        elif ranks[0].dead:
            ends.dead += ranks
        elif any(_waited_s(wait) >= patience_s for wait in graph.predecessors(ranks[0])):
            _place(ranks[0], ends, now, patience_s)
    return ends


def _place(rank: Rank, ends: _Ends, now: float, patience_s: float) -> None:
    """Sorts a live rank that others have long waited for, and that waits for nobody."""
    members = rank.members.values()
    pending = [operation for member in members if member.communicator.gpu_clock for operation in member.pending]
    if rank.silent(now):
        ends.silent.append(rank)
    elif rank.quiet_s < patience_s or not rank.resting:
        return  # it is on its way
    elif rank.liveness is Liveness.STOPPED:
        ends.late["frozen"].append(rank)
    elif rank.incomplete or any(Condition.CAPTURED in member.condition for member in members):
        ends.doubtful.append(rank)
    elif pending:
        # Nothing is running, or it would wait for somebody. But a collective that NCCL does not report might be.
        hidden = any(unseen_calls(member) for member in members)
        (ends.doubtful if hidden else ends.late["device_stalled"]).append(rank)
    elif rank.joining or rank.calling:
        ends.opaque = True
    elif rank.unconfirmed:
        ends.doubtful.append(rank)
    else:
        ends.late["stalled"].append(rank)


def _is_common_pause(job: Job, waits: list[Wait]) -> bool:
    """Most ranks rest outside any operation, and the others may only have run ahead before they paused too."""
    if not all(wait.may_be_early for wait in waits):
        return False
    held = {rank for wait in waits for rank in wait.holders}
    free = [rank for rank in job.ranks.values() if rank.resting and not rank.gone and rank not in held]
    return 2 * len(free) > len(job.ranks)


def _waited_s(wait: Wait) -> float:
    """By the agents' own reports, so that the analyzer's lag is never taken for a wait."""
    return max((rank.quiet_s for rank in wait.holders if not rank.dead), default=0.0)
