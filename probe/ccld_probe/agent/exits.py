"""Records when and how ranks exit. The agent is not their parent, so it watches each one through a pidfd."""

import contextlib
import ctypes
import fcntl
import os
import select
import struct
import threading
import time
from dataclasses import dataclass

from .proc import read_stat

# Each watched process takes a file descriptor, besides that of its ring.
_MAX_WATCHED = 256
# Linux 6.15 and later keep a reaped process's status in its pidfd.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("=Q52xi")
_PF_EXITING = 4
# Pythons that were built for old kernels, as conda's are, lack os.pidfd_open. The call has this number on every CPU.
_PIDFD_OPEN = 434
_libc = ctypes.CDLL(None)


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
        threading.Thread(target=self._run, name="ccld-exits", daemon=True).start()

    def watch(self, pid: int) -> Exit:
        """Return an Exit whose time and status are filled in when the process exits, if the kernel reports them."""
        record = Exit(pid)
        with self._lock, contextlib.suppress(OSError):
            has_room = len(self._watched) < _MAX_WATCHED and not self._closed
            if has_room and (descriptor := _libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))) >= 0:
                self._watched[descriptor] = record
                self._poll.register(descriptor, select.EPOLLIN)
        return record

    def record_now(self, record: Exit) -> None:
        """Record the exit now, because the ring's lock is gone. Freeing a GPU can delay the real exit by seconds."""
        with self._lock:
            for descriptor in [descriptor for descriptor, other in self._watched.items() if other is record]:
                self._record_exit(descriptor, time.monotonic())

    def close(self) -> None:
        self._closed = True

    def _run(self) -> None:
        while not self._closed:
            ready = self._poll.poll(1)
            now = time.monotonic()
            with self._lock:
                # Poll again under the lock: a descriptor may have been closed and reused since.
                for descriptor, _ in self._poll.poll(0) if ready else ():
                    self._record_exit(descriptor, now)
        with self._lock:
            while self._watched:
                os.close(self._watched.popitem()[0])
            self._poll.close()

    def _record_exit(self, descriptor: int, now: float) -> None:
        record = self._watched.pop(descriptor)
        record.at, record.status = now, _unreaped_status(record.pid) or _reaped_status(descriptor)
        self._poll.unregister(descriptor)
        os.close(descriptor)


def _unreaped_status(pid: int) -> int:
    """Return the wait status of a process that is exiting. Return 0 if it is not, or if the agent may not see it."""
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
