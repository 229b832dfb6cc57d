"""Names for analyzers, from which one can tell that another on its own host has died."""

import contextlib
import os
import secrets
import socket
from pathlib import Path


def new_owner() -> str:
    return f"{_host()} {os.getpid()} {_started(str(os.getpid()))} {secrets.token_hex(8)}"


def has_died_here(owner: str | None) -> bool:
    """A release that named no owner had the database to itself."""
    if owner is None:
        return True
    host, pid, started, *_ = [*owner.rsplit(" ", 3), "", ""]
    return host == _host() and _started(pid) != started


def _host() -> str:
    """A container may have its host's name and not see its processes, and a user may not see another's."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}"
    return socket.gethostname()


def _started(pid: str) -> str:
    """In ticks since boot, which tells a process from a later one with its pid."""
    with contextlib.suppress(OSError):
        state, *fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].decode().split()
        return "" if state == "Z" else fields[18]
    return ""
