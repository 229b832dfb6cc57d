"""Finds in /proc the thread that a rank's ring names as its training thread."""

import contextlib
import itertools
import os
from typing import Any

from .. import proc

# More than any rank has. It bounds the search in a process that only poses as one.
_MAX_THREADS = 8192


class TrainingThread:
    """The thread that makes a rank's steps. It is the main thread if the ring names none, or one that has ended."""

    def __init__(self) -> None:
        self.tid = 0  # as in /proc/PID/task; 0 if the process may not be inspected
        self.ident = 0  # as threading.get_ident() gives it in the rank, or 0 if unknown. Unverified: only compare it.
        self.run_queue_ns: int | None = None  # a total over the threads that have had this role
        self._named = 0, 0  # the pid, and the thread's id in the rank's own pid namespace
        self._waited_ns: int | None = None  # this thread's own total at the previous read

    def read(self, pid: int, header: Any) -> None:
        """Follow the ring's header. `pid` is its verified writer, or 0."""
        earlier, named = self.tid, (pid, int(header["training_tid"]))
        if named != self._named:
            self._named, self.tid = named, _find(*named) if all(named) else pid
        if self.tid != pid and not os.path.exists(f"/proc/{pid}/task/{self.tid}"):
            self.tid = pid
        is_named = self.tid != pid or named[1] == int(header["pid"])
        self.ident = int(header["training_ident"]) if pid and is_named else 0
        waited_ns = proc.run_queue_ns(pid, self.tid) if pid else None
        if waited_ns is None or self.run_queue_ns is None:
            self.run_queue_ns = waited_ns
        elif self.tid == earlier:
            self.run_queue_ns += max(waited_ns - (self._waited_ns or 0), 0)
        self._waited_ns = waited_ns


def _find(pid: int, own_tid: int) -> int:
    """Return the id here of the process's thread that calls itself `own_tid`, or `pid` if there is none."""
    if _own_tid(pid, own_tid) == own_tid:
        return own_tid
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/task") as threads:
        for thread in itertools.islice(threads, _MAX_THREADS):
            if _own_tid(pid, int(thread.name)) == own_tid:
                return int(thread.name)
    return pid


def _own_tid(pid: int, tid: int) -> int | None:
    try:
        with open(f"/proc/{pid}/task/{tid}/status", "rb") as file:
            status = file.read()
    except OSError:
        return None
    # NSpid:  48102  7
    ids = status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return int(ids[-1]) if ids else tid
