"""Learns when gloo's asynchronous collectives end, from a few threads that wait for them in turn.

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

from . import _library, _threads
from ._signals import raised_by_handler

# A wait cannot be interrupted, so the process's exit may have to sit one out.
_LONGEST_WAIT = timedelta(seconds=0.2)
# A wait that runs out raises, and with this on torch takes seconds over each exception and says so.
_MAY_WAIT = os.environ.get("TORCH_SHOW_CPP_STACKTRACES", "0") == "0"
# Without a wait, an end is seen late by at most this share of the operation's time, within these bounds.
_POLL_SHARE = 0.02
_POLL_S = 0.001, 0.05
# Each waits for one communicator. With more than these in use at once, a follower polls several.
_MOST_FOLLOWERS = 4
# Longer than a follower's longest poll.
_LET_GO_S = 0.25
_wait = Work.wait  # torch's own: the one that _waits puts in its place speaks for the script

# The ticket, the future, the Work, and whether a follower may wait for it.
_Operation = tuple[int, Any, Any, bool]


class _Follower(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="ccld-hook", daemon=True)
        self.lanes: dict[int, deque[_Operation]] = {}  # by communicator, oldest first
        self.wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe to use from a signal's handler
        self.dismissed = False
        self.awake = False  # so it may still hold a Work that has left its lane

    def run(self) -> None:
        try:
            while not self.dismissed:
                self.awake = True
                if self._see_one_out():
                    with _collecting:
                        self.collect()
                else:
                    self.awake = False
                    self.wake.get()
        except Exception as error:
            _library.lose_sight(error)
        finally:
            self.awake = False

    def busy_lanes(self) -> list[deque[_Operation]]:
        return list(filter(None, list(self.lanes.values())))

    def collect(self) -> None:
        for lane in self.busy_lanes():
            while lane and lane[0][1].done():
                _end(*lane.popleft()[:3])

    def dismiss(self) -> None:
        self.dismissed = True
        self.wake.put(None)

    def _see_one_out(self) -> bool:
        """Return True once some lane's oldest operation is done, and False if there is none."""
        since = time.monotonic()
        while oldest := self._oldest():
            if self.dismissed or any(future.done() for _, future, _, _ in oldest):
                return True
            _, future, work, may_wait = oldest[0]
            if may_wait and len(oldest) == 1:
                with contextlib.suppress(Exception):  # the future has the operation's error too
                    _wait(work, _LONGEST_WAIT)
            if future.done():
                return True
            time.sleep(min(max(_POLL_SHARE * (time.monotonic() - since), _POLL_S[0]), _POLL_S[1]))
        return False

    def _oldest(self) -> list[_Operation]:
        oldest = []
        for lane in self.busy_lanes():
            with contextlib.suppress(IndexError):  # another thread has just emptied it
                oldest.append(lane[0])
        return oldest


_followers: list[_Follower] = []
# By its id, the ticket of each Work that the script posted. Held here until it ends, the Work is the very object that
# torch hands to the script.
posted: dict[int, int] = {}
_collecting = threading.Lock()
_stopping = False
_short_of_threads = False  # until the next group is made


def follow(boxed: Any, ticket: int, communicator: int, *, by_script: bool, on_host: bool) -> None:
    work = Work.unbox(boxed)
    try:
        future = work.get_future()
    except RuntimeError:
        future = None
    follower = None if future is None or _stopping else _follower_for(communicator)
    if follower is None:
        _library.end(ticket, _library.UNOBSERVABLE)
        return
    if by_script:
        posted[id(work)] = ticket
    # For a device's tensors, a wait would hold up the job's stream.
    follower.lanes.setdefault(communicator, deque()).append((ticket, future, work, on_host and _MAY_WAIT))
    follower.wake.put(None)


def _follower_for(communicator: int) -> _Follower | None:
    """Choose the one that has this communicator's operations, else one with none. Else start one, or share one."""
    followers = list(_followers)
    for follower in followers:
        if follower.lanes.get(communicator):
            return follower
    least_busy = min(followers, key=lambda follower: len(follower.busy_lanes()), default=None)
    if least_busy and (len(followers) >= _MOST_FOLLOWERS or not least_busy.busy_lanes()):
        return least_busy
    return _start_follower() or least_busy


def _start_follower() -> _Follower | None:
    global _short_of_threads
    if _short_of_threads or _threads.are_scarce():
        if not (_short_of_threads or _followers):
            consequence = "so ccld starts no thread, and cannot see when gloo's asynchronous collectives end."
            _library.warn(f"{_threads.SCARCE}, {consequence}".encode())
        _short_of_threads = True
        return None
    follower = _Follower()
    try:
        follower.start()
    except RuntimeError as error:  # the process has all the threads that it may
        if raised_by_handler(error):
            raise
        return None
    _followers.append(follower)
    return follower


def yield_threads() -> None:
    """Before a group is made, end the followers that have nothing to do if the group may need their threads."""
    global _short_of_threads
    _short_of_threads = False
    if _followers and _threads.are_scarce():
        collect()
        for follower in [follower for follower in _followers if not follower.busy_lanes()]:
            _followers.remove(follower)
            follower.dismiss()
            follower.join(_LET_GO_S)


def collect() -> None:
    """Ends the operations that are done, for a caller that may have kept the GIL from the followers."""
    for follower in list(_followers):
        # The lock's holder may be this very thread, under a signal's handler.
        if any(follower.lanes.values()) and not _collecting.locked():
            with _collecting:
                follower.collect()


def let_go() -> None:
    """Before a group is destroyed, drop every finished Work, since each keeps its group's sockets and one thread.

    If a follower dropped the last one, the job would make its next group while this one was still being closed.
    """
    deadline = time.monotonic() + _LET_GO_S
    collect()
    for follower in list(_followers):
        while follower.awake and time.monotonic() < deadline:
            lanes = [list(lane) for lane in follower.busy_lanes()]
            if any(lane and not lane[0][1].done() for lane in lanes):
                break  # it is waiting for that one
            time.sleep(_POLL_S[0] / 10)


def forget(communicator: int) -> None:
    for follower in list(_followers):
        for ticket, future, work, _ in list(follower.lanes.pop(communicator, ())):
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
