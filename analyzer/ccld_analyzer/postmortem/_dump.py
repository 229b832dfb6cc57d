"""One Flight Recorder dump, cut down to what a verdict needs. A job's dumps do not fit in memory whole."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ._evidence import MAX_RANKS, Unreadable
from ._track import Entry, Status, Track, count_of, seconds_of, track_of, word_of

_MOST_FRAMES = 64


@dataclass
class Dump:
    tracks: dict[str, Track]  # by the group's name
    tables: dict[str, tuple[str, str]]  # likewise: its description, and its ranks as they were written
    statuses: dict[int, Status]  # by id
    whole: bool  # it has every operation that the rank ever made
    operations: int
    last_at: float
    last_group: str
    stack: tuple[str, ...]
    rank: int | None = None
    rank_guessed: bool = False  # from a number in its path that may count something else
    name: str = ""
    written_at: float | None = None
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)  # `tables`, parsed


def is_dump(document: object) -> bool:
    if not isinstance(document, dict):
        return False
    return "pg_config" in document or "pg_status" in document or ("entries" in document and "version" in document)


def summarize(document: dict[str, Any]) -> Dump:
    try:
        return _summarize(document)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        what = f"an entry has no {error}" if isinstance(error, KeyError) else str(error)
        raise Unreadable(f"it is not laid out as a Flight Recorder dump is ({what[:100]})") from None


def _summarize(document: dict[str, Any]) -> Dump:
    entries: list[Entry] = document.get("entries") or []
    statuses = {
        int(id): Status(*(count_of(status.get(f"last_{field}_collective", 0)) for field in Status._fields))
        for id, status in (document.get("pg_status") or {}).items()
    }
    tables = {
        word_of(name): (word_of(table.get("desc", "")), _written(table.get("ranks", "")))
        for name, table in (document.get("pg_config") or {}).items()
    }
    by_id: dict[Any, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_id[entry.get("pg_id"), entry["process_group"][0]].append(entry)
    # Only with TORCH_NCCL_ENABLE_TIMING is a start recorded.
    timed = any(status.started for status in statuses.values())
    timed |= any(own[0].get("time_discovered_started_ns") or own[0]["state"] == "started" for own in by_id.values())
    # A name comes again after destroy_process_group, and the later group stands.
    tracks = {word_of(name): track_of(own, statuses.get(id), timed) for (id, name), own in by_id.items()}
    last = entries[-1] if entries else {}
    operations = count_of(last.get("record_id", len(entries) - 1) + 1) or sum(one.enqueued for one in statuses.values())
    whole = operations == len(entries) and statuses.keys() <= {track.id for track in tracks.values()}
    rank = document.get("rank")
    return Dump(
        tracks,
        tables,
        statuses,
        whole,
        operations,
        seconds_of(last),
        word_of(last["process_group"][0]) if last else "",
        tuple(
            word_of(f"{one['name']} ({one['filename']}:{one['line']})") for one in last.get("frames", [])[:_MOST_FRAMES]
        ),
        rank if type(rank) is int and 0 <= rank < MAX_RANKS else None,
    )


def _written(ranks: object) -> str:
    return ranks if isinstance(ranks, str) else json.dumps(ranks)
