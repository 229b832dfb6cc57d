"""Asks PyTorch which followed operations have ended, and puts those that have not in the ring.

PyTorch's watchdog polls their CUDA events anyway. This module reads only what it has found, and makes no CUDA call.
"""

from __future__ import annotations

import json
import threading
from collections import deque
from typing import Any

import torch

from . import _library
from ._groups import Communicator, nccl_backend
from ._library import ASYNC, FAILED
from ._operation import NEVER, Operation
from ._signals import raised_by_handler

# CUDA lets a host run about 1,000 launches ahead of a stream.
_MOST_FOLLOWED = 2048
# An agent sends no more of a rank's running operations, or of its queued ones.
_MOST_SHOWN = 128

_operations: deque[Operation] = deque(maxlen=_MOST_FOLLOWED)  # oldest first
_shown: list[tuple[Operation, bool]] = []  # each with whether it has started
_tickets: list[int] = []
_showing = threading.RLock()
launches = 0
step_launches = 0  # those that are not in the background


def follow(operations: list[Operation], *, posted: bool) -> None:
    """Follow one launch. Unless the script has `posted` it, to wait later, its stream is taken to wait at once."""
    global launches, step_launches
    launches += 1
    step_launches += not operations[0].communicator.background
    for operation in operations:
        operation.order, operation.blocks_from = launches, NEVER if posted else launches + 1
    _operations.extend(operations)
    operations[0].communicator.transfers += operations[0].is_transfer


def note_wait(operations: list[Operation]) -> None:
    for operation in operations:
        operation.blocks_from = min(operation.blocks_from, launches + 1)


def learn_from(work: Any, operations: list[Operation]) -> None:
    """Keep the future that the watchdog completes. Unlike the Work, it holds no tensor."""
    communicator = operations[0].communicator
    if communicator.has_results:
        try:
            result = work.get_future_result()
        except (AttributeError, RuntimeError) as error:
            if raised_by_handler(error):
                raise
            communicator.has_results = False
            return
        for operation in operations:
            operation.result = result


def next_sequence(communicator: Communicator) -> int:
    """Return the number that PyTorch will give the group's next collective, or 0 if its status has no such numbers."""
    if communicator.status_key == "":
        return 0
    backend = nccl_backend(communicator.process_group())
    if communicator.status_key is None:
        communicator.status_key = str(getattr(backend, "uid", ""))
    return backend._get_sequence_number_for_group() + 1 if communicator.status_key else 0


def set_off() -> None:
    """Take the operations out of the ring again, since the rank is making a call and they may have ended."""
    if _shown:
        _show([])


def review() -> None:
    """Bring the ring up to date for a rank that rests."""
    order, operations = launches, list(_operations)
    open_ones = [one for one in operations if not one.ended]
    # A group's first call adds to the Flight Recorder's table, which the dump reads without a lock.
    may_ask = all(one.communicator.used for one in open_ones)
    status = _status() if may_ask and any(one.torch_sequence for one in open_ones) else {}
    unfinished, confirmed = _sort_out(operations, status)
    with _showing:
        if order != launches:
            return
        while _operations and _operations[0].ended:
            _operations.popleft()
        if (shown := _with_starts(unfinished)) != _shown:
            _show(shown)
        _library.confirm(confirmed)


def fail(communicators: list[Communicator]) -> None:
    """Log the unfinished operations of these as failed, after the watchdog has given up on them."""
    with _showing:
        for (operation, _), ticket in zip(_shown, _tickets):
            if operation.communicator in communicators:
                _library.end(ticket, FAILED)
        _shown.clear()


def _status() -> dict[str, dict[str, str]]:
    """Return the Flight Recorder's counts by group. With its entries, the dump would query CUDA events."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    return dict(json.loads(dump(includeCollectives=False)).get("pg_status") or {}) if dump else {}


def _sort_out(operations: list[Operation], status: dict[str, dict[str, str]]) -> tuple[list[Operation], bool]:
    """Mark those that have ended. Return those known to be unfinished, and whether that leaves none in doubt."""
    unfinished, confirmed = [], True
    passed: set[tuple[Communicator, int]] = set()  # lanes in which a later operation has ended
    for operation in reversed(operations):
        communicator = operation.communicator
        lane = communicator, operation.lane
        ended = operation.ended or lane in passed or not communicator.number or _has_ended(operation, status)
        if ended:
            operation.ended = True
            if lane not in passed and not operation.is_transfer:
                passed.add(lane)
                _library.settle(operation.call[0], operation.sequence)
        elif ended is None:
            confirmed &= communicator.background
        else:
            unfinished.append(operation)
    return unfinished[::-1], confirmed


def _has_ended(operation: Operation, status: dict[str, dict[str, str]]) -> bool | None:
    """Return None where PyTorch does not know, as for a graph's replay."""
    if operation.result is not None:
        return bool(operation.result.done()) and operation.result.value() == 0
    communicator, number = operation.communicator, operation.torch_sequence
    counts = status.get(communicator.status_key or "")
    if not (number and counts):
        return None
    enqueued, completed = int(counts["last_enqueued_collective"]), int(counts["last_completed_collective"])
    if not communicator.transfers:
        return completed >= number if enqueued >= number else None
    # Transfers have numbers of their own, and PyTorch writes those to the same two fields.
    surely_its_own = completed == number and abs(number - communicator.transfers) > 1 + _open_transfers(communicator)
    return surely_its_own or None


def _open_transfers(communicator: Communicator) -> int:
    return sum(one.communicator is communicator and one.is_transfer and not one.ended for one in list(_operations))


def _with_starts(unfinished: list[Operation]) -> list[tuple[Operation, bool]]:
    """Pair each with whether it counts as started: no earlier one holds its stream or its lane."""
    heads: dict[tuple[Communicator, int], int] = {}
    blocked_from, shown = [NEVER, NEVER], []  # for the step's streams, and for those of background threads
    for operation in unfinished[:_MOST_SHOWN]:
        first = heads.setdefault((operation.communicator, operation.lane), operation.order) == operation.order
        side = operation.communicator.background
        shown.append((operation, first and operation.order < blocked_from[side]))
        blocked_from[side] = min(blocked_from[side], operation.blocks_from)
    return shown


def _show(shown: list[tuple[Operation, bool]]) -> None:
    with _showing:
        while _tickets:
            _library.hide(_tickets.pop())
        _shown[:] = shown
        for operation, started in shown:
            number, function, dtype, flags, peer, size = operation.call
            if operation.blocks_from != NEVER:
                flags &= ~ASYNC
            _tickets.append(_library.show(number, function, dtype, flags, peer, size, operation.sequence, started))
