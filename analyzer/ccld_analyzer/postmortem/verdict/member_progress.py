"""Infers the operation that each rank was in. Most files show what was enqueued and completed, but not started."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import median_high, median_low

from ..collectives import ROOTED, UNKNOWN, function_of
from ..evidence import Group, Position, Transfer


@dataclass(eq=False)
class MemberProgress:
    """One member's position in a group, with the unknown counts filled in."""

    group: Group
    rank: int
    position: Position
    enqueued: int
    completed: int
    function: str  # of its first unfinished collective
    transfers: list[Transfer]  # the first for each peer and direction
    started: bool = False  # whether its first unfinished collective has started

    @property
    def unfinished(self) -> bool:
        return self.enqueued > self.completed


def progress_of(group: Group, positions: dict[int, Position]) -> list[MemberProgress]:
    """Return the progress of each member whose counts or transfers are known."""
    lowest = min((at.enqueued for at in positions.values() if at.enqueued is not None), default=0)
    found = []
    for rank, at in positions.items():
        enqueued = max(at.enqueued or 0, at.failed or 0, at.completed or 0)
        completed = at.completed if at.completed is not None else at.failed - 1 if at.failed else min(lowest, enqueued)
        completed = min(completed, at.failed - 1) if at.failed else completed
        firsts = {(one.sending, one.peer): one for one in reversed(at.transfers)}
        if enqueued or firsts or at.enqueued is not None:
            call = at.calls.get(completed + 1)
            function = function_of(call.function) if call else UNKNOWN
            function = UNKNOWN if function in ("send", "recv") else function
            found.append(MemberProgress(group, rank, at, enqueued, completed, function, list(firsts.values())))
    return found


def infer_starts(groups: list[list[MemberProgress]]) -> None:
    """Guess whether each rank's first unfinished collectives, sends and receives had started to run."""
    by_rank: dict[int, list[MemberProgress]] = defaultdict(list)
    behind: set[int] = set()
    for members in groups:
        behind.update(member.rank for member in _behind(members))
        for member in members:
            by_rank[member.rank].append(member)
    for rank, own in by_rank.items():
        # A GPU usually runs a rank's collectives in the order of their calls, and transfers in parallel with them.
        orders = (one.position.order for one in own if one.unfinished and one.position.order is not None)
        first = min(orders, default=math.inf)
        for member in own:
            at, runs = member.position, rank not in behind
            if at.started is not None and member.group.on_gpu:
                member.started = runs and at.started > member.completed
            else:
                member.started = runs and (not member.group.on_gpu or (at.order or 0) <= first)
            member.started &= member.unfinished
            member.transfers = [
                one._replace(started=runs and ((one.order or 0) <= first if one.started is None else one.started))
                for one in member.transfers
            ]


def _behind(members: list[MemberProgress]) -> list[MemberProgress]:
    """Return the members whose GPU has not finished a collective that most others have, so is not waiting for them."""
    known = [member for member in members if member.position.completed is not None and member.group.on_gpu]
    counts = [member.completed for member in known] or [0]
    low, high = median_low(counts), median_high(counts)
    late = (member for member in known if member.unfinished and member.completed < high)
    # In a collective with a root, half of the members may finish without the rest.
    return [one for one in late if one.function not in (*ROOTED, UNKNOWN) or one.completed + 1 < low]
