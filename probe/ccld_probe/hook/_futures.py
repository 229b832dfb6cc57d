"""Learns when gloo's asynchronous collectives end, by polling their futures.

A callback would make gloo's thread take the GIL. That deadlocks against a thread that destroys the group while it holds
the GIL, and aborts the process if it comes while the interpreter shuts down.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import deque
from typing import Any

from torch.distributed import Work

from . import _library
from ._signals import raised_by_handler

# An end is seen late by at most this share of the operation's time, within these bounds.
_POLL_SHARE = 0.02
_POLL_S = 0.001, 0.05

_running: dict[int, deque[tuple[int, Any, int]]] = {}  # by communicator, oldest first: ticket, future, id of the Work
# By id, the ticket and the Work of each that the script posted. Held here until it ends, the Work is the very object
# that torch hands to the script.
posted: dict[int, tuple[int, Any]] = {}
_collecting = threading.Lock()
_followed_at = 0.0
_wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe to use from a signal's handler
_stopping = False
_poller: threading.Thread | None = None


def follow(boxed: Any, ticket: int, communicator: int, *, by_script: bool) -> None:
    global _followed_at, _poller
    work = Work.unbox(boxed)
    try:
        future = work.get_future()
    except RuntimeError:
        future = None
    if future is None or _stopping:
        _library.end(ticket, _library.UNOBSERVABLE)
        return
    if by_script:
        posted[id(work)] = ticket, work
    _running.setdefault(communicator, deque()).append((ticket, future, id(work) if by_script else 0))
    _followed_at = time.monotonic()
    if _poller is None:
        _poller = threading.Thread(target=_poll, name="ccld-hook", daemon=True)
        _poller.start()
    _wake.put(None)


def collect() -> bool:
    """Ends the operations that are done, and returns whether any is left."""
    if not _running:
        return False
    if not _collecting.locked():  # its holder may be this very thread, under a signal's handler
        with _collecting:
            for operations in list(_running.values()):
                while operations and operations[0][1].done():
                    _end(*operations.popleft())
    return any(list(_running.values()))


def forget(communicator: int) -> None:
    for ticket, future, key in list(_running.pop(communicator, ())):
        if future.done():
            _end(ticket, future, key)
        else:
            posted.pop(key, None)


def stop() -> None:
    """At exit, because a thread that comes back from torch while the interpreter shuts down aborts the process."""
    global _stopping
    _stopping = True
    _wake.put(None)
    if _poller is not None:
        _poller.join(1)
    collect()


def _end(ticket: int, future: Any, key: int) -> None:
    outcome = _library.FAILED
    try:
        future.value()
        outcome = 0
    except Exception as error:
        if raised_by_handler(error):
            raise
    finally:
        _library.end(ticket, outcome)
        posted.pop(key, None)


def _poll() -> None:
    try:
        while not _stopping:
            delay_s = min(max(_POLL_SHARE * (time.monotonic() - _followed_at), _POLL_S[0]), _POLL_S[1])
            with contextlib.suppress(queue.Empty):
                _wake.get(timeout=delay_s if collect() else None)
    except Exception as error:
        _library.lose_sight(error)
