"""One Flight Recorder dump, reduced to what a verdict needs, because a job's whole dumps do not fit in memory."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ..evidence import MAX_RANKS, Unreadable
from .group_history import Entry, GroupHistory, Status, count_of, history_of, seconds_of, text_of

_MAX_FRAMES = 64


@dataclass
class Dump:
    histories: dict[str, GroupHistory]  # by group name
    tables: dict[str, str]  # each group's ranks as unparsed text, by group name
    statuses: dict[int, Status]  # by group id
    whole: bool  # the buffer has not wrapped, so the dump has every operation of the rank
    operations: int
    last_at: float  # Unix time of the rank's last call
    last_group: str
    stack: tuple[str, ...]
    rank: int | None = None
    rank_guessed: bool = False  # taken from a number in the path that may count something else
    name: str = ""
    written_at: float | None = None
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the ranks of `tables`, parsed

    @property
    def on_gpu(self) -> bool:
        """False for a dump with a gloo group. gloo's table of ranks has no name."""
        return all(history.on_gpu for history in self.histories.values()) and "" not in self.tables

    @property
    def waiting_since(self) -> float:
        """The Unix time of the rank's oldest unfinished call, or infinity if there is none."""
        return min((history.waiting_since for history in self.histories.values()), default=math.inf)


def is_dump(document: object) -> bool:
    if not isinstance(document, dict):
        return False
    return "pg_config" in document or "pg_status" in document or ("entries" in document and "version" in document)


def summarize(document: dict[str, Any]) -> Dump:
    try:
        return _summarize(document)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        what = f"an entry has no {error}" if isinstance(error, KeyError) else str(error)
        raise Unreadable(f"it does not have the layout of a Flight Recorder dump ({what[:100]})") from None


def _summarize(document: dict[str, Any]) -> Dump:
    entries: list[Entry] = document.get("entries") or []
    statuses = {
        int(id): Status(*(count_of(status.get(f"last_{field}_collective", 0)) for field in Status._fields))
        for id, status in (document.get("pg_status") or {}).items()
    }
    tables = {text_of(name): str(table.get("ranks", "")) for name, table in (document.get("pg_config") or {}).items()}
    by_id: dict[Any, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_id[entry.get("pg_id"), entry["process_group"][0]].append(entry)
    # Starts are recorded only with TORCH_NCCL_ENABLE_TIMING.
    timed = any(status.started for status in statuses.values())
    timed |= any(own[0].get("time_discovered_started_ns") or own[0]["state"] == "started" for own in by_id.values())
    # A name is reused after destroy_process_group. The later group is kept.
    histories = {text_of(name): history_of(own, statuses.get(id), timed) for (id, name), own in by_id.items()}
    last = entries[-1] if entries else {}
    operations = count_of(last.get("record_id", len(entries) - 1) + 1) or sum(one.enqueued for one in statuses.values())
    whole = operations == len(entries) and statuses.keys() <= {history.id for history in histories.values()}
    last_group = text_of(last["process_group"][0]) if last else ""
    frames = last.get("frames", [])[:_MAX_FRAMES]
    stack = tuple(text_of(f"{one['name']} ({one['filename']}:{one['line']})") for one in frames)
    rank = given if type(given := document.get("rank")) is int and 0 <= given < MAX_RANKS else None
    return Dump(histories, tables, statuses, whole, operations, seconds_of(last), last_group, stack, rank)
