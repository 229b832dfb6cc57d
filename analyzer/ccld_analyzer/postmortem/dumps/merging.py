"""Selects the Flight Recorder dumps that belong to one run of a job, and merges them into the evidence."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from statistics import mode

import numpy as np

from ..collectives import ROOTED, UNKNOWN, group_by_call, needs_all_members
from ..evidence import WORLD, Call, Evidence, Group, Position
from ..logs.prefixes import quoted
from .dump import Dump
from .group_history import GroupHistory, Status
from .rank_inference import infer_ranks

_NO_RANK = "neither its path nor its groups show its rank; put the global rank in its name, as in trace_rank_3"
# Hosts' clocks may differ by minutes, and no job restarts sooner.
_SAME_RUN_S = 300.0
# No rank makes calls for longer than this after its peers have timed out.
_MAX_OUTLIVED_S = 3600.0
_MAX_TIMEOUT_S = 30 * 86400.0  # a longer timeout means that the job has none
_MAX_GAPS = 8
# A count further than this from the other members' counts belongs to another group, or to transfers.
_MAX_LEAD = 4096


def select_dumps(dumps: list[Dump], skip: Callable[[str, str], None]) -> dict[int, Dump]:
    """Return one dump for each rank, all from one run. Call `skip` with the name of each other dump, and a reason."""
    infer_ranks(dumps)
    chosen: dict[int, Dump] = {}
    for dump in sorted(dumps, key=lambda dump: (dump.on_gpu, dump.last_at, dump.written_at or 0), reverse=True):
        if dump.rank is None:
            skip(dump.name, _NO_RANK)
        elif chosen.setdefault(dump.rank, dump) is not dump:
            skip(dump.name, "another dump of the same rank is at least as recent")
    while earlier := _of_an_earlier_run(chosen):
        for rank in earlier:
            skip(chosen.pop(rank).name, "it is older than the other dumps, and does not match them")
    return dict(sorted(chosen.items()))


def span_of(dumps: dict[int, Dump]) -> tuple[float, float] | None:
    """Return the Unix times of the job's last call, and of the moment when that call would time out."""
    last_at = max((dump.last_at for dump in dumps.values()), default=0.0)
    return (last_at, last_at + _timeout_s(dumps)) if last_at else None


def _timeout_s(dumps: dict[int, Dump]) -> float:
    timeouts_s = (history.timeout_s for dump in dumps.values() for history in dump.histories.values())
    return min(max(timeouts_s, default=0.0), _MAX_TIMEOUT_S)


def _of_an_earlier_run(dumps: dict[int, Dump]) -> dict[int, Dump]:
    """Return the dumps left over from an earlier run. A rank that dies, or a smaller job, does not overwrite them.

    Age alone proves nothing, because a rank that stalled long ago also has an old last call.
    """
    times = sorted(dump.last_at for dump in dumps.values() if dump.last_at)
    gaps = [(later - at, at) for at, later in pairwise(times) if at < times[-1] - _SAME_RUN_S]
    if not gaps:
        return {}
    inconsistent = any(map(_is_inconsistent, histories_by_group(dumps).values()))
    # If most dumps are a little older than the rest, they may be from a running job, taken one by one.
    few = 2 * len(gaps) <= len(dumps)
    for gap_s, until in sorted(gaps, reverse=True)[:_MAX_GAPS]:
        older = {rank: dump for rank, dump in dumps.items() if 0 < dump.last_at <= until}
        newer = {rank: dump for rank, dump in dumps.items() if dump.last_at > until}
        waited = any(dump.waiting_since < np.inf for dump in older.values())
        outlived = gap_s > _timeout_s(older) + _MAX_OUTLIVED_S
        if (
            (inconsistent and few)
            or (outlived and (inconsistent or waited))
            or (gap_s > _SAME_RUN_S and _has_restarted(older, newer))
        ):
            return older
    return {}


def _has_restarted(older: dict[int, Dump], newer: dict[int, Dump]) -> bool:
    """Return whether the newer dumps are from a new run: the job's size differs, or a group's counts went back."""
    sizes = [{len(one.groups[WORLD]) for one in side.values() if WORLD in one.groups} for side in (older, newer)]
    if all(sizes) and sizes[0].isdisjoint(sizes[1]):
        return True
    before, after = histories_by_group(older), histories_by_group(newer)
    return any(
        min(history.completed * history.numbered for history in before[name].values())
        > max(history.enqueued for history in after[name].values()) + 1
        and all(needs_all_members(history.call(history.completed)) for history in before[name].values())
        for name in before.keys() & after.keys()
    )


def histories_by_group(dumps: dict[int, Dump]) -> dict[str, dict[int, GroupHistory]]:
    found: dict[str, dict[int, GroupHistory]] = defaultdict(dict)
    for rank, dump in dumps.items():
        for name, history in dump.histories.items():
            found[name][rank] = history
    return found


def _is_inconsistent(histories: dict[int, GroupHistory]) -> bool:
    """Return whether a group's members differ in a call, or one has completed far more than another has called."""
    lowest = min(history.enqueued for history in histories.values())
    return any(history.completed > lowest + 1 for history in histories.values()) or _first_mismatch(histories) > 0


def add_dumps(dumps: dict[int, Dump], evidence: Evidence) -> None:
    tables = {name: ranks for dump in dumps.values() for name, ranks in dump.groups.items()}
    # gloo has one table, with no name. It lists the whole job until a second group is created.
    world = tables.get(WORLD) or tables.get("", ())
    if world == tuple(range(len(world))) and len(world) > max(dumps):
        evidence.world_size = len(world)
    for rank, dump in dumps.items():
        process = evidence.process(rank)
        process.dumped, process.stack = True, dump.stack
        evidence.operations += dump.operations
        if dump.rank_guessed:
            process.remarks.append(f"Rank {rank} means the dump {quoted(dump.name)}, which has {rank} in its path.")
        if not dump.histories and any(status.enqueued > status.completed for status in dump.statuses.values()):
            evidence.group(f"own:{rank}").position(rank).in_collective = True  # the counts may be those of transfers
    statuses = {rank: _named_statuses(dump) for rank, dump in dumps.items()}
    for name, histories in histories_by_group(dumps).items():
        group, first = evidence.group(name), next(iter(histories.values()))
        group.on_gpu, group.name = first.on_gpu, "" if first.description == "undefined" else first.description
        if ranks := tables.get(name):
            group.size, group.members = len(ranks), dict(enumerate(ranks))
        elif name == WORLD:
            group.size, group.members = evidence.world_size, {rank: rank for rank in dumps}
        if not all(history.numbered for history in histories.values()):
            for rank, history in histories.items():
                waits = history.completed != history.enqueued and len(history.numbers)
                group.positions[rank] = Position(transfers=history.position.transfers, in_collective=bool(waits))
            continue
        group.positions = {rank: history.position for rank, history in histories.items()}
        idle = (rank for rank in group.members.values() if rank in dumps and rank not in histories)
        ids = {history.id for history in histories.values()}
        lowest, highest = (end(history.completed for history in histories.values()) for end in (min, max))
        has_transfers = any(history.has_transfers for history in histories.values())
        following = next(filter(None, (history.call(highest + 1) for history in histories.values())), Call(UNKNOWN))
        for rank in idle:
            dump = dumps[rank]
            status = None if has_transfers else statuses[rank].get(name) or _guessed_status(dump, ids, lowest)
            # A rank with no entry in the group has nothing unfinished in it.
            count = 0 if dump.whole else status.enqueued if status else highest
            group.positions[rank] = Position(count, None, count)
            evidence.process(rank).may_wait_unseen |= not (dump.whole or status) and following.function in ROOTED
        odd = _first_mismatch(histories)
        for history in histories.values():
            history.position.recall = history.past
            for number in {odd, history.completed + 1}:
                if call := history.call(number):
                    history.position.calls[number] = call
    _size_gloo_groups(dumps, evidence)


def _named_statuses(dump: Dump) -> dict[str, Status]:
    """Return a dump's counts by group name, not by id. Ids and names rise together, unless names are hashes."""
    names = [name for name in dump.groups if name.isascii() and name.isdigit()]
    if len(names) != len(dump.statuses) or len(names) != len(dump.groups):
        return {WORLD: dump.statuses[0]} if 0 in dump.statuses and not dump.histories.keys() & {WORLD} else {}
    ids = dict(zip(sorted(names, key=int), sorted(dump.statuses), strict=True))
    agrees = all(ids.get(name) == history.id for name, history in dump.histories.items())
    return {name: dump.statuses[id] for name, id in ids.items()} if agrees else {}


def _guessed_status(dump: Dump, ids: set[int], near: int) -> Status | None:
    """Return a rank's counts for a group that its dump does not name, by the id that the other members use for it."""
    free = ids - {history.id for history in dump.histories.values()}
    status = dump.statuses.get(min(free)) if len(ids) == len(free) == 1 else None
    return status if status and abs(status.enqueued - near) <= _MAX_LEAD else None


def _first_mismatch(histories: dict[int, GroupHistory]) -> int:
    """Return the number of the first collective that two members called differently, or 0."""
    codes: dict[Call, int] = {}
    seen_numbers = seen_codes = np.empty(0, np.int64)
    doubtful: set[int] = set()
    for history in histories.values():
        table = [-1 if call.function == UNKNOWN else codes.setdefault(call, len(codes)) for call in history.calls]
        own = np.array(table, np.int64)[history.kinds]
        numbers, own = history.numbers[own >= 0], own[own >= 0]
        if np.array_equal(numbers, seen_numbers) and np.array_equal(own, seen_codes):
            continue
        seen_numbers, firsts = np.unique(np.append(seen_numbers, numbers), return_index=True)
        seen_codes = np.append(seen_codes, own)[firsts]
        doubtful.update(numbers[seen_codes[seen_numbers.searchsorted(numbers)] != own][:8].tolist())
    for number in sorted(doubtful)[:64]:
        calls = {rank: call for rank, history in histories.items() if (call := history.call(number))}
        if len(group_by_call(calls)) > 1:
            return number
    return 0


def _size_gloo_groups(dumps: dict[int, Dump], evidence: Evidence) -> None:
    """Guess the sizes that gloo omits. Groups made together usually have one size, so a smaller one lacks a dump."""
    siblings: dict[tuple[int, str], list[Group]] = defaultdict(list)
    for name, histories in histories_by_group(dumps).items():
        if (group := evidence.groups[name]).size is None and name != WORLD:
            siblings[mode(history.id for history in histories.values()), group.name].append(group)
    for groups in siblings.values():
        size = max(len(group.positions) for group in groups)
        for group in groups:
            group.size = size if len(group.positions) < size else None
