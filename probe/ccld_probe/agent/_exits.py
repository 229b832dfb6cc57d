"""When and how ranks die. The agent is not their parent, so it has the kernel tell it through a pidfd."""

import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from dataclasses import dataclass

from ._proc import read_stat

# Each takes a descriptor, beside its ring's.
_MOST_WATCHED = 256
# Linux 6.15 and later keep a reaped process's status in its pidfd.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("=Q52xi")
_PF_EXITING = 4


@dataclass
class Exit:
    pid: int
    at: float | None = None
    status: int | None = None  # as waitpid gives it


class Exits:
    def __init__(self) -> None:
        self._watched: dict[int, Exit] = {}
        self._lock = threading.Lock()
        self._poll = select.epoll()
        self._closed = False
        threading.Thread(target=self._follow, name="ccld-exits", daemon=True).start()

    def watch(self, pid: int) -> Exit:
        """The result is filled in when the process dies, if the kernel allows."""
        awaited = Exit(pid)
        with self._lock, contextlib.suppress(OSError, AttributeError):
            if len(self._watched) < _MOST_WATCHED and not self._closed:
                descriptor = os.pidfd_open(pid)
                self._watched[descriptor] = awaited
                self._poll.register(descriptor, select.EPOLLIN)
        return awaited

    def settle(self, awaited: Exit) -> None:
        """For a process whose ring is unlocked. That comes first, by seconds if it has a GPU to give back."""
        with self._lock:
            for descriptor in [descriptor for descriptor, other in self._watched.items() if other is awaited]:
                self._note(descriptor, time.monotonic())

    def close(self) -> None:
        self._closed = True

    def _follow(self) -> None:
        while not self._closed:
            ready = self._poll.poll(1)
            now = time.monotonic()
            with self._lock:
                # Asked again, since a descriptor may have been settled and reused meanwhile.
                for descriptor, _ in self._poll.poll(0) if ready else ():
                    self._note(descriptor, now)
        with self._lock:
            while self._watched:
                os.close(self._watched.popitem()[0])
            self._poll.close()

    def _note(self, descriptor: int, now: float) -> None:
        awaited = self._watched.pop(descriptor)
        awaited.at, awaited.status = now, _unreaped_status(awaited.pid) or _reaped_status(descriptor)
        self._poll.unregister(descriptor)
        os.close(descriptor)


def _unreaped_status(pid: int) -> int:
    """0 is also what a reader without permission sees."""
    stat = read_stat(pid)
    return stat.exit_status if stat and stat.flags & _PF_EXITING else 0


def _reaped_status(descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        known, status = _PIDFD_INFO.unpack(
            fcntl.ioctl(descriptor, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        )
        if known & _PIDFD_INFO_EXIT:
            return int(status)
    return None
