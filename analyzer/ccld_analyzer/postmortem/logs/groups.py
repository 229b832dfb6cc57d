"""Turns the watchdog's timeouts and counts into each member's position in its group."""

from collections import defaultdict
from collections.abc import Iterable

from ..evidence import WORLD, Evidence, Position, Transfer
from .attempts import Attempt
from .attribution import TRANSFERS, GroupResolver, complete_failures, presume_ranks
from .facts import Counts, Failure, Laggard, Membership, Victim


def add_groups(attempt: Attempt, evidence: Evidence) -> None:
    counts, memberships = attempt.all(Counts), attempt.all(Membership)
    failures = complete_failures(attempt.all(Failure), counts)
    if any(failure.rank is None and failure.group is None for failure in failures):
        failures = presume_ranks(failures, counts, evidence)
    resolver = GroupResolver(evidence, [*failures, *counts, *memberships], dated="dated" in attempt.marks)
    for member in memberships:
        if group := resolver.group_of(member):
            group.members[member.local_rank], group.size = member.rank, member.size
            evidence.world_size = member.size if group.key == WORLD else evidence.world_size
    placed = [(failure, *place) for failure in failures if (place := resolver.member_of(failure, failure.number))]
    # Each rank counts its own sends and receives, and those counts overwrite the group's. A batch of transfers is
    # printed as COALESCED, but so is a batch of collectives.
    batches = defaultdict(set)
    for failure, group, _ in placed:
        if failure.call.function == "COALESCED":
            batches[group.key].add(failure.number)
    uneven = {group.key for failure, group, _ in placed if failure.call.function in TRANSFERS}
    uneven |= {key for key, numbers in batches.items() if len(numbers) > 1}
    for failure, group, position in placed:
        _add_failure(failure, position, comparable=failure.call.function != "COALESCED" or group.key not in uneven)
    for one in counts:
        if place := resolver.member_of(one, one.failed or 0):
            group, position = place
            # On a rank that did not time out, a count may be that of a batch of transfers.
            hidden = group.key in uneven or (group.key in batches and not one.failed)
            if not hidden or one.failed in position.calls:
                _add_counts(one, position, whole=not hidden)
            elif one.failed:
                position.failed = position.failed or 0
    _add_laggards(attempt.all(Laggard), evidence)
    _add_victims(attempt.all(Victim), evidence)
    _doubt_bystanders(evidence, subgroups="subgroups" in attempt.marks)
    if any(failure.group is None and failure.rank not in (None, failure.local_rank) for failure in failures):
        # Subgroups have timed out, so the same number on two ranks may belong to two groups.
        for group in evidence.groups.values():
            if group.key.startswith("seq:") and len({at.calls.get(at.failed or 0) for at in group.all_positions}) > 1:
                for position in group.all_positions:
                    position.calls.clear()


def _add_failure(failure: Failure, position: Position, *, comparable: bool) -> None:
    number, function = failure.number, failure.call.function
    if failure.waited_s is not None:
        position.waited_s = max(position.waited_s or 0, failure.waited_s)
    if function in TRANSFERS and not any(transfer.number == number for transfer in position.transfers):
        position.transfers.append(Transfer(function == "SEND", number=number))
    if function in TRANSFERS or not (number and comparable):
        position.failed = position.failed or 0
        return
    position.failed = min(position.failed or number, number)
    position.enqueued = max(position.enqueued or 0, number)
    position.calls.setdefault(number, failure.call)


def _add_counts(counts: Counts, position: Position, *, whole: bool) -> None:
    if counts.failed:
        position.failed = min(position.failed or counts.failed, counts.failed)
    if whole:
        position.enqueued = max(position.enqueued or 0, counts.enqueued, counts.failed or 0)
        position.started = _highest(position.started, counts.started)
        position.completed = _highest(position.completed, counts.completed)


def _highest(*counts: int | None) -> int | None:
    return max((count for count in counts if count is not None), default=None)


def _add_laggards(laggards: Iterable[Laggard], evidence: Evidence) -> None:
    failed_in = defaultdict(set)
    for group in evidence.groups.values():
        for position in group.all_positions:
            failed_in[position.failed].add(group.key)
    for local, missed in laggards:
        if not missed or len(failed_in[missed]) != 1:
            continue
        group = evidence.groups[next(iter(failed_in[missed]))]
        # If a higher local rank of the group equals its global rank, so does this one.
        is_global = group.key == WORLD or (group.key.startswith("seq:") and local < max(group.members))
        rank = group.members.get(local, local if is_global else None)
        if rank is not None:
            evidence.process(rank)
        position = group.position(rank, local)
        if position.enqueued is None:
            position.enqueued = position.completed = missed - 1


def _doubt_bystanders(evidence: Evidence, *, subgroups: bool) -> None:
    """Mark ranks that are behind in the default group, but may be waiting in another that has not timed out yet."""
    positions = evidence.groups[WORLD].positions if WORLD in evidence.groups else {}
    first = min((at.failed for at in positions.values() if at.failed), default=0)
    behind = [rank for rank, at in positions.items() if at.enqueued is not None and at.enqueued < first]
    for process in map(evidence.process, behind if subgroups or len(behind) > 1 else ()):
        process.may_wait_unseen |= not process.dumped


def _add_victims(victims: Iterable[Victim], evidence: Evidence) -> None:
    known = evidence.failed_ranks()
    for victim in victims:
        evidence.process(victim.rank)
        if victim.rank not in known:
            group = evidence.group(f"own:{victim.rank}")
            group.on_gpu = victim.on_gpu
            position = group.position(victim.rank)
            position.failed, position.waited_s = 0, victim.waited_s
