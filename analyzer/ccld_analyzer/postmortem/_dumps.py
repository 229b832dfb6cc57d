"""Adds up a job's Flight Recorder dumps."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from ._calls import ROOTED, UNKNOWN, sides
from ._dump import Dump
from ._dump_ranks import settle_ranks
from ._evidence import WORLD, Call, Evidence, Group, Position
from ._track import Status, Track
from .logs._prefixes import quoted

_NO_RANK = "neither its path nor its groups tell its rank; put the global rank in its name, as in trace_rank_3"
# Hosts' clocks may differ by minutes, and no job restarts sooner.
_SAME_RUN_S = 300.0
# No rank makes calls for longer than this after its peers have timed out.
_OUTLIVES_S = 3600.0
_LONGEST_TIMEOUT_S = 30 * 86400.0  # a longer one stands for none
_MOST_GAPS = 8
# A count further than this from the other members' is that of another group, or of transfers.
_PLAUSIBLE_LEAD = 4096


def choose(dumps: list[Dump], skip: Callable[[str, str], None]) -> dict[int, Dump]:
    """One for each rank, all of one run."""
    settle_ranks(dumps)
    chosen: dict[int, Dump] = {}
    for dump in sorted(dumps, key=lambda dump: (_on_gpu(dump), dump.last_at, dump.written_at or 0), reverse=True):
        if dump.rank is None:
            skip(dump.name, _NO_RANK)
        elif chosen.setdefault(dump.rank, dump) is not dump:
            skip(dump.name, "another dump of the same rank is as late or later")
    while earlier := _of_an_earlier_run(chosen):
        for rank in earlier:
            skip(chosen.pop(rank).name, "it is from an earlier time than the other dumps, and does not fit them")
    return dict(sorted(chosen.items()))


def span_of(dumps: dict[int, Dump]) -> tuple[float, float] | None:
    """From the job's last call until that would time out."""
    last_at = max((dump.last_at for dump in dumps.values()), default=0.0)
    return (last_at, last_at + _timeout_s(dumps)) if last_at else None


def _timeout_s(dumps: dict[int, Dump]) -> float:
    timeouts_s = (track.timeout_s for dump in dumps.values() for track in dump.tracks.values())
    return min(max(timeouts_s, default=0.0), _LONGEST_TIMEOUT_S)


def _of_an_earlier_run(dumps: dict[int, Dump]) -> dict[int, Dump]:
    """A rank that dies writes no dump, and so leaves that of an earlier run in place, as a smaller job leaves many.

    Age alone does not tell: a rank that stalled long ago has an old last call too.
    """
    times = sorted(dump.last_at for dump in dumps.values() if dump.last_at)
    gaps = [(later - at, at) for at, later in pairwise(times) if at < times[-1] - _SAME_RUN_S]
    if not gaps:
        return {}
    at_odds = any(map(_is_at_odds, tracks_by_group(dumps).values()))
    # If most are old, and not by much, they may be those of a running job, taken one by one.
    few = 2 * len(gaps) <= len(dumps)
    for gap_s, until in sorted(gaps, reverse=True)[:_MOST_GAPS]:
        older = {rank: dump for rank, dump in dumps.items() if 0 < dump.last_at <= until}
        newer = {rank: dump for rank, dump in dumps.items() if dump.last_at > until}
        waited = any(track.waiting_since < np.inf for dump in older.values() for track in dump.tracks.values())
        outlived = gap_s > _timeout_s(older) + _OUTLIVES_S
        if (
            (at_odds and few)
            or (outlived and (at_odds or waited))
            or (gap_s > _SAME_RUN_S and _has_begun_again(older, newer))
        ):
            return older
    return {}


def _has_begun_again(older: dict[int, Dump], newer: dict[int, Dump]) -> bool:
    """The job has another size, or every later count of some group is behind what had been completed."""
    sizes = [{len(one.groups[WORLD]) for one in side.values() if WORLD in one.groups} for side in (older, newer)]
    if all(sizes) and sizes[0].isdisjoint(sizes[1]):
        return True
    before, after = tracks_by_group(older), tracks_by_group(newer)
    return any(
        min((track.position.completed or 0) * track.numbered for track in before[name].values())
        > max(track.position.enqueued or 0 for track in after[name].values()) + 1
        and all(map(_ends_in_no_root, before[name].values()))
        for name in before.keys() & after.keys()
    )


def _ends_in_no_root(track: Track) -> bool:
    """A root runs ahead of the others."""
    call = track.call(track.position.completed or 0)
    return call is not None and call.function not in (*ROOTED, UNKNOWN)


def _on_gpu(dump: Dump) -> bool:
    return all(track.on_gpu for track in dump.tracks.values()) and "" not in dump.tables


def tracks_by_group(dumps: dict[int, Dump]) -> dict[str, dict[int, Track]]:
    found: dict[str, dict[int, Track]] = defaultdict(dict)
    for rank, dump in dumps.items():
        for name, track in dump.tracks.items():
            found[name][rank] = track
    return found


def _is_at_odds(tracks: dict[int, Track]) -> bool:
    least = min(track.position.enqueued or 0 for track in tracks.values())
    return any((track.position.completed or 0) > least + 1 for track in tracks.values()) or bool(_first_odd(tracks))


def fold(dumps: dict[int, Dump], evidence: Evidence) -> None:
    tables = {name: ranks for dump in dumps.values() for name, ranks in dump.groups.items()}
    # gloo has one table, with no name: the world's, until another group is made.
    world = tables.get(WORLD) or tables.get("", ())
    if world == tuple(range(len(world))) and len(world) > max(dumps):
        evidence.world_size = len(world)
    for rank, dump in dumps.items():
        process = evidence.process(rank)
        process.dumped, process.stack = True, dump.stack
        evidence.operations += dump.operations
        if dump.rank_guessed:
            process.remarks.append(f"Rank {rank} stands for the dump {quoted(dump.name)}, by the {rank} in that path.")
        if not dump.tracks and any(status.enqueued > status.completed for status in dump.statuses.values()):
            evidence.group(f"own:{rank}").position(rank).inside = True  # the counts may be those of transfers
    statuses = {rank: _named_statuses(dump) for rank, dump in dumps.items()}
    for name, tracks in tracks_by_group(dumps).items():
        group, first = evidence.group(name), next(iter(tracks.values()))
        group.on_gpu, group.name = first.on_gpu, "" if first.description == "undefined" else first.description
        if ranks := tables.get(name):
            group.size, group.members = len(ranks), dict(enumerate(ranks))
        elif name == WORLD:
            group.size, group.members = evidence.world_size, {rank: rank for rank in dumps}
        if not all(track.numbered for track in tracks.values()):
            _fold_unnumbered(group, tracks)
            continue
        group.positions = {rank: track.position for rank, track in tracks.items()}
        idle = (rank for rank in group.members.values() if rank in dumps and rank not in tracks)
        ids = {track.id for track in tracks.values()}
        least, most = (end(track.position.completed or 0 for track in tracks.values()) for end in (min, max))
        exchanges, head = any(track.exchanges for track in tracks.values()), _head(tracks, most)
        for rank in idle:
            dump = dumps[rank]
            status = None if exchanges else statuses[rank].get(name) or _guessed_status(dump, ids, least)
            # Having no entry there, it has nothing unfinished there.
            count = 0 if dump.whole else status.enqueued if status else most
            group.positions[rank] = Position(count, None, count)
            evidence.process(rank).hides_waits |= not (dump.whole or status) and head in ROOTED
        odd = _first_odd(tracks)
        for track in tracks.values():
            for number in {odd, (track.position.completed or 0) + 1}:
                if call := track.call(number):
                    track.position.calls[number] = call
    _size_gloo_groups(dumps, evidence)


def _head(tracks: dict[int, Track], completed: int) -> str:
    return next((call.function for track in tracks.values() if (call := track.call(completed + 1))), UNKNOWN)


def _fold_unnumbered(group: Group, tracks: dict[int, Track]) -> None:
    for rank, track in tracks.items():
        waits = track.position.completed != track.position.enqueued and len(track.numbers)
        group.positions[rank] = Position(transfers=track.position.transfers, inside=bool(waits))


def _named_statuses(dump: Dump) -> dict[str, Status]:
    """Statuses are by id, and tables by name. Both count up as groups are made, unless the names are hashes."""
    names = [name for name in dump.groups if name.isascii() and name.isdigit()]
    if len(names) != len(dump.statuses) or len(names) != len(dump.groups):
        return {WORLD: dump.statuses[0]} if 0 in dump.statuses and not dump.tracks.keys() & {WORLD} else {}
    ids = dict(zip(sorted(names, key=int), sorted(dump.statuses), strict=True))
    agrees = all(ids.get(name) == track.id for name, track in dump.tracks.items())
    return {name: dump.statuses[id] for name, id in ids.items()} if agrees else {}


def _guessed_status(dump: Dump, ids: set[int], near: int) -> Status | None:
    """Members mostly have one id for their group."""
    free = ids - {track.id for track in dump.tracks.values()}
    status = dump.statuses.get(min(free)) if len(ids) == len(free) == 1 else None
    return status if status and abs(status.enqueued - near) <= _PLAUSIBLE_LEAD else None


def _first_odd(tracks: dict[int, Track]) -> int:
    """The first collective that two members made differently, or 0."""
    codes: dict[Call, int] = {}
    seen_numbers = seen_codes = np.empty(0, np.int64)
    doubtful: set[int] = set()
    for track in tracks.values():
        table = [-1 if call.function == UNKNOWN else codes.setdefault(call, len(codes)) for call in track.calls]
        own = np.array(table, np.int64)[track.kinds]
        numbers, own = track.numbers[own >= 0], own[own >= 0]
        if np.array_equal(numbers, seen_numbers) and np.array_equal(own, seen_codes):
            continue
        seen_numbers, firsts = np.unique(np.append(seen_numbers, numbers), return_index=True)
        seen_codes = np.append(seen_codes, own)[firsts]
        doubtful.update(numbers[seen_codes[seen_numbers.searchsorted(numbers)] != own][:8].tolist())

    def made(number: int) -> Iterator[tuple[int, Call]]:
        return ((rank, call) for rank, track in tracks.items() if (call := track.call(number)))

    return next((number for number in sorted(doubtful)[:64] if len(sides(dict(made(number)))) > 1), 0)


def _size_gloo_groups(dumps: dict[int, Dump], evidence: Evidence) -> None:
    """Their members are not listed. Siblings are mostly of one size, so a smaller one lacks a dump."""
    siblings: dict[tuple[int, str], list[Group]] = defaultdict(list)
    for name, tracks in tracks_by_group(dumps).items():
        if (group := evidence.groups[name]).size is None and name != WORLD:
            siblings[Counter(track.id for track in tracks.values()).most_common(1)[0][0], group.name].append(group)
    for groups in siblings.values():
        size = max(len(group.positions) for group in groups)
        for group in groups:
            group.size = size if len(group.positions) < size else None
