"""One rank's history in one group, from its dump: the calls that it made, and how far it had got."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import count, groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ...state import agreement
from ...state.columns import Column
from ...state.past import Past, PastCall, recalled_after
from ..collectives import UNKNOWN, comparable, function_of
from ..evidence import Call, Position, Transfer

Entry = dict[str, Any]
_PEER = re.compile(r"(?:->|<-)(\d{1,6})$")
_MAX_TRANSFERS, _MAX_COUNT = 64, 1 << 39
_DEFAULT_TIMEOUT_MS = 600_000
# An operation that lasted this share of its timeout may have been ended by the timeout of a slightly earlier one.
SHARE_OF_TIMEOUT = 0.95


class Status(NamedTuple):
    """The numbers of a group's latest operations. Each may be that of a send or receive, which have their own count."""

    enqueued: int
    started: int
    completed: int


@dataclass
class GroupHistory:
    """The entries of one dump for one group. Each Column has a row for each collective."""

    id: int  # the group's index among those that this rank has created
    description: str
    on_gpu: bool
    timeout_s: float
    position: Position
    numbers: Column
    kinds: Column  # indexes in `calls`
    calls: list[Call]
    created_at: Column
    orders: Column  # among all of the rank's entries
    waiting_since: float
    has_transfers: bool  # the rank has sent or received in this group
    overdue: bool  # the last collective was seen to end only after its timeout
    numbered: bool  # False where transfers use up collectives' numbers, as before PyTorch 2.6

    @property
    def enqueued(self) -> int:
        return self.position.enqueued or 0

    @property
    def completed(self) -> int:
        return self.position.completed or 0

    def call(self, number: int) -> Call | None:
        index = self.numbers.searchsorted(number)
        return self.calls[self.kinds[index]] if index < len(self.numbers) and self.numbers[index] == number else None

    def past(self, last: int) -> Past:
        """Return the calls up to this one, for the rules that look for their pattern."""
        after = recalled_after(last)
        part = slice(*self.numbers.searchsorted([after, last], "right"))
        made = [agreement.Call(one.function, one.dtype, one.elements_in, -1) for one in self.calls]
        rows = zip(self.orders[part].tolist(), self.numbers[part].tolist(), self.kinds[part].tolist(), strict=True)
        return Past(after, last, [PastCall(order, number, made[kind]) for order, number, kind in rows])


def history_of(entries: list[Entry], status: Status | None, timed: bool) -> GroupHistory:
    last = entries[-1]
    on_gpu, counter = not last["profiling_name"].startswith("gloo"), "collective_seq_id"
    counter = counter if counter in last else "seq_id"
    numbers = _column(entries, counter)
    enqueued, collectives, numbered = count_of(numbers[-1]), entries, True
    transfers: list[Entry] = []
    spellings = set(map(itemgetter("profiling_name"), entries))
    if not (np.diff(numbers) > 0).all() or {function_of(one) for one in spellings} & {"send", "recv", UNKNOWN}:
        collectives, transfers, numbered = _unbatched(entries, counter)
        numbers = _column(collectives, counter)
        numbered &= bool((np.diff(numbers) > 0).all()) and not (transfers and counter == "seq_id")
    kinds, calls = _kinds(collectives)
    unfinished = _unfinished(collectives, on_gpu)
    waiting = [one for one in transfers if not _has_ended(one)]
    if status and on_gpu:
        # The parts of a batch are never marked as ended, and a dump of only active entries omits the ended batch.
        if status.enqueued == status.completed > 0:
            unfinished, waiting = [], []
        elif transfers and status.enqueued == transfers[-1].get("p2p_seq_id") and not any(map(_has_ended, entries)):
            waiting = [one for one in waiting if one["p2p_seq_id"] > status.completed]
        elif not transfers and status.enqueued == enqueued:
            unfinished = [one for one in unfinished if one[counter] > status.completed]
    position = Position(enqueued, None, max(count_of(unfinished[0][counter]) - 1, 0) if unfinished else enqueued)
    if unfinished:
        position.order = _order(unfinished[0])
        if timed and on_gpu:
            position.started = (position.completed or 0) + (unfinished[0]["state"] == "started")
    position.transfers = [_transfer(one, timed) for one in waiting[:_MAX_TRANSFERS]]
    return GroupHistory(
        id=count_of(last.get("pg_id", 0)),
        description=text_of(last["process_group"][1]),
        on_gpu=on_gpu,
        timeout_s=count_of(last.get("timeout_ms", _DEFAULT_TIMEOUT_MS)) / 1e3,
        position=position,
        numbers=numbers,
        kinds=kinds,
        calls=calls,
        created_at=_column(collectives, "time_created_ns") / 1e9 if not on_gpu else np.empty(0),
        orders=np.fromiter(map(dict.get, collectives, repeat("record_id"), repeat(-1)), np.int64, len(collectives)) + 1,
        waiting_since=min(map(seconds_of, unfinished[:1] + waiting[:1]), default=math.inf),
        # gloo records no transfer, but counts each in `op_id`.
        has_transfers=bool(transfers) or (not on_gpu and last.get("op_id", enqueued) != enqueued),
        overdue=bool(collectives) and _is_overdue(collectives[-1]),
        numbered=numbered,
    )


def _kinds(collectives: list[Entry]) -> tuple[Column, list[Call]]:
    """Return each entry's index among the distinct calls, and those calls. `map` keeps a million entries fast."""
    names, shapes = (map(itemgetter(key), collectives) for key in ("profiling_name", "input_sizes"))
    sizes = map(sum, map(map, repeat(math.prod), shapes))
    dtypes = map(tuple, map(dict.get, collectives, repeat("input_dtypes"), repeat(())))
    indexes: dict[Any, int] = defaultdict(count().__next__)
    kinds = np.fromiter(map(indexes.__getitem__, zip(names, sizes, dtypes, strict=True)), np.int32, len(collectives))
    calls = [
        Call(text_of(name), count_of(size), None, text_of(types[0] if types else "")) for name, size, types in indexes
    ]
    return kinds, list(map(comparable, calls))


def _unbatched(entries: list[Entry], counter: str) -> tuple[list[Entry], list[Entry], bool]:
    """Split entries into collectives and transfers (sends and receives). Also return whether each has its own count.

    The entries of a batch share their numbers, and the last entry has the state of the whole batch.
    """
    collectives: list[Entry] = []
    transfers, numbered, before = [], True, None
    for (number, _), run in groupby(entries, lambda entry: (entry[counter], entry.get("p2p_seq_id"))):
        *parts, last = run
        state = {"state": last["state"], "retired": last.get("retired")}
        own = [one | state for one in (*parts, last) if function_of(one["profiling_name"]) in ("send", "recv")]
        if own or last.get("is_p2p"):
            transfers += own
            numbered &= before in (None, number)
        elif not collectives or collectives[-1][counter] != number:
            collectives.append(last | {"profiling_name": UNKNOWN} if parts else last)
        before = number
    return collectives, transfers, numbered


def _unfinished(collectives: list[Entry], on_gpu: bool) -> list[Entry]:
    """Return the collectives that have not ended. A GPU runs them in order, while gloo runs several at once."""
    if not on_gpu:
        return [entry for entry in collectives if not entry.get("retired")]
    first = len(collectives)
    while first and not _has_ended(collectives[first - 1]):
        first -= 1
    return collectives[first:]


def _has_ended(entry: Entry) -> bool:
    return bool(entry.get("retired")) or entry["state"] == "completed"


def _is_overdue(entry: Entry) -> bool:
    lasted_ns = (entry.get("time_discovered_completed_ns") or 0) - entry.get("time_created_ns", 0)
    return bool(lasted_ns >= SHARE_OF_TIMEOUT * 1e6 * entry.get("timeout_ms", _DEFAULT_TIMEOUT_MS))


def _transfer(entry: Entry, timed: bool) -> Transfer:
    peer, sending = _PEER.search(entry["profiling_name"]), function_of(entry["profiling_name"]) == "send"
    started = entry["state"] == "started" if timed else None
    return Transfer(sending, peer and int(peer[1]), count_of(entry.get("p2p_seq_id", 0)), started, _order(entry))


def _column(entries: list[Entry], key: str) -> Column:
    return np.fromiter(map(itemgetter(key), entries), np.int64, len(entries)).clip(0)


def count_of(value: Any) -> int:
    return min(max(int(value), 0), _MAX_COUNT)


def _order(entry: Entry) -> int:
    return count_of(entry.get("record_id", 0))


def seconds_of(entry: Entry) -> float:
    return min(max(int(entry.get("time_created_ns", 0)), 0), 1 << 62) / 1e9


def text_of(value: object) -> str:
    if not isinstance(value, str | int):
        raise TypeError(f"a name is a {type(value).__name__}")
    return str(value)[:300].encode(errors="replace").decode()
