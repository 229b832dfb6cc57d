"""Names an analyzer in the database by its host and process, so that another on that host can tell when it has died."""

import contextlib
import os
import secrets
import socket
from pathlib import Path


def new_owner() -> str:
    return f"{_host()} {os.getpid()} {_started(str(os.getpid()))} {secrets.token_hex(8)}"


def has_died_here(owner: str | None) -> bool:
    """Return whether this owner ran on this host and has exited. A row with no owner counts as having a dead one."""
    if owner is None:
        return True
    host, pid, started, *_ = [*owner.rsplit(" ", 3), "", ""]
    return host == _host() and _started(pid) != started


def _host() -> str:
    """Identify this host by its name, PID namespace and user, since those decide which processes are visible."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}"
    return socket.gethostname()


def _started(pid: str) -> str:
    """Return a live process's start time, or "". The time tells it from a later process with the same pid."""
    with contextlib.suppress(OSError):
        state, *fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].decode().split()
        return "" if state == "Z" else fields[18]
    return ""
