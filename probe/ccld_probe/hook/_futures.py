"""Learns when gloo's asynchronous collectives end, from a thread for each communicator that waits for them in turn.

A callback would make gloo's thread take the GIL. That deadlocks against a thread that destroys the group while it holds
the GIL, and aborts the process if it comes while the interpreter shuts down.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections import deque
from datetime import timedelta
from typing import Any

from torch.distributed import Work

from . import _library
from ._signals import raised_by_handler

# A wait cannot be interrupted, so the process's exit may have to sit one out.
_LONGEST_WAIT = timedelta(seconds=0.2)
# A wait that runs out raises, and with this on torch takes seconds over each exception and says so.
_MAY_WAIT = os.environ.get("TORCH_SHOW_CPP_STACKTRACES", "0") == "0"
# Without a wait, an end is seen late by at most this share of the operation's time, within these bounds.
_POLL_SHARE = 0.02
_POLL_S = 0.001, 0.05
_wait = Work.wait  # torch's own: the one that _waits puts in its place speaks for the script


class _Follower(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="ccld-hook", daemon=True)
        # Oldest first: the ticket, the future, the Work, and whether this thread may wait for it.
        self.operations: deque[tuple[int, Any, Any, bool]] = deque()
        self.wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe to use from a signal's handler
        self.dismissed = False

    def run(self) -> None:
        try:
            while not self.dismissed:
                if self._see_oldest_out():
                    with _collecting:
                        self.collect()
                else:
                    self.wake.get()
        except Exception as error:
            _library.lose_sight(error)

    def collect(self) -> None:
        while self.operations and self.operations[0][1].done():
            _end(*self.operations.popleft()[:3])

    def dismiss(self) -> None:
        self.dismissed = True
        self.wake.put(None)

    def _see_oldest_out(self) -> bool:
        try:
            _, future, work, may_wait = self.operations[0]
        except IndexError:
            return False
        since = time.monotonic()
        while not (self.dismissed or future.done()):
            if may_wait:
                with contextlib.suppress(Exception):  # the future has the operation's error too
                    _wait(work, _LONGEST_WAIT)
            if not future.done():
                time.sleep(min(max(_POLL_SHARE * (time.monotonic() - since), _POLL_S[0]), _POLL_S[1]))
        return True


_followers: dict[int, _Follower] = {}  # by communicator
# By its id, the ticket of each Work that the script posted. Held here until it ends, the Work is the very object that
# torch hands to the script.
posted: dict[int, int] = {}
_collecting = threading.Lock()
_stopping = False


def follow(boxed: Any, ticket: int, communicator: int, *, by_script: bool, on_host: bool) -> None:
    work = Work.unbox(boxed)
    try:
        future = work.get_future()
    except RuntimeError:
        future = None
    follower = None if future is None or _stopping else _followers.get(communicator) or _start_follower(communicator)
    if follower is None:
        _library.end(ticket, _library.UNOBSERVABLE)
        return
    if by_script:
        posted[id(work)] = ticket
    # For a device's tensors, a wait would hold up the job's stream.
    follower.operations.append((ticket, future, work, on_host and _MAY_WAIT))
    follower.wake.put(None)


def _start_follower(communicator: int) -> _Follower | None:
    follower = _Follower()
    try:
        follower.start()
    except RuntimeError as error:  # the process has all the threads that it may
        if raised_by_handler(error):
            raise
        return None
    _followers[communicator] = follower
    return follower


def collect() -> None:
    """Ends the operations that are done, for a caller that may have kept the GIL from the followers."""
    for follower in list(_followers.values()):
        # The lock's holder may be this very thread, under a signal's handler.
        if follower.operations and not _collecting.locked():
            with _collecting:
                follower.collect()


def forget(communicator: int) -> None:
    follower = _followers.pop(communicator, None)
    if follower is not None:
        follower.dismiss()
        for ticket, future, work, _ in list(follower.operations):
            if future.done():
                _end(ticket, future, work)
            else:
                posted.pop(id(work), None)


def stop() -> None:
    """At exit, because a thread that comes back from torch while the interpreter shuts down aborts the process."""
    global _stopping
    _stopping = True
    followers = [thread for thread in threading.enumerate() if isinstance(thread, _Follower)]
    for follower in followers:
        follower.dismiss()
    for follower in followers:
        if follower.is_alive():
            follower.join(1)
    collect()


def _end(ticket: int, future: Any, work: Any) -> None:
    outcome = _library.FAILED
    try:
        future.value()
        outcome = 0
    except Exception as error:
        if raised_by_handler(error):
            raise
    finally:
        _library.end(ticket, outcome)
        posted.pop(id(work), None)
