"""The ring directory, the lock on it that says an agent serves it, and the file that turns probes off."""

import contextlib
import errno
import fcntl
import functools
import logging
import os
import re
import stat
import time
from pathlib import Path

from . import _proc

_log = logging.getLogger("ccld.agent")

DEFAULT_DIRECTORY = Path("/dev/shm/ccld")
# Probes and `ccld run` hold the lock for an instant, to see whether anybody else does.
_LOCK_PATIENCE_S = 1.0
# Reading /proc/locks holds up every file lock on the node for a moment, and `ccld run` asks once a second.
_HOLDERS_KNOWN_FOR_S = 30.0


class DirectoryTaken(Exception):
    pass


def make_directory(path: Path) -> None:
    """Every user's ranks write here, as in /tmp."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.mkdir()
        directory = open_directory(path)
        try:
            os.fchmod(directory, 0o1777)
        finally:
            os.close(directory)


def open_directory(path: Path) -> int:
    """It may be a symbolic link only of root's or this user's: anybody can put one in /dev/shm."""
    found = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        status = os.fstat(found)
        if not stat.S_ISLNK(status.st_mode):
            return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=found)
        if status.st_uid not in _trusted_users():
            raise OSError(errno.EPERM, "it is another user's symbolic link")
        return os.open(path.parent / os.readlink("", dir_fd=found), os.O_RDONLY | os.O_DIRECTORY)
    finally:
        os.close(found)


def _trusted_users() -> tuple[int, ...]:
    """In a user namespace root goes by another number, the one that owns /dev/null."""
    return 0, os.geteuid(), os.stat(os.devnull).st_uid


def off_switch(directory: Path) -> Path | None:
    """The file that keeps this user's ranks from making rings, as native/surroundings.c looks for it."""
    for folder in (Path("/etc/ccld"), DEFAULT_DIRECTORY, directory):
        with contextlib.suppress(OSError):
            if (folder / "off").lstat().st_uid in _trusted_users():
                return folder / "off"
    return None


def take_directory(path: Path) -> int:
    """Marks the directory as served for as long as the returned descriptor is open."""
    make_directory(path)
    directory = open_directory(path)
    if path == DEFAULT_DIRECTORY and not os.geteuid():
        # Whoever ran a job first made it, and as its owner could remove everybody's rings.
        with contextlib.suppress(OSError):
            os.fchown(directory, 0, 0)
            os.fchmod(directory, 0o1777)
    deadline = time.monotonic() + _LOCK_PATIENCE_S
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return directory
        time.sleep(0.02)
    if not os.geteuid() and _is_locked_by_strangers(_name_in_locks(directory)):
        _log.warning("another user's process has the lock on %s. This agent serves it all the same.", path)
        return directory
    os.close(directory)
    raise DirectoryTaken(path)


def _name_in_locks(directory: int) -> str:
    status = os.fstat(directory)
    return f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"


@functools.lru_cache(16)
def _was_locked_by_strangers(file: str, _period: float) -> bool:
    return _is_locked_by_strangers(file)


def _is_locked_by_strangers(file: str) -> bool:
    """Return whether only others than root and this user hold the lock. They cannot read this user's rings."""
    holders = []
    with contextlib.suppress(OSError):
        # 1: FLOCK  ADVISORY  WRITE 2560 00:1a:7 0 EOF
        holders = re.findall(rf": FLOCK +\w+ +\w+ (\d+) {file} ", Path("/proc/locks").read_text())
    processes = [_proc.describe(int(pid)) for pid in holders]
    # A holder that is out of sight, as from a container, is taken for the node's agent.
    return bool(processes) and all(process and process.user not in _trusted_users() for process in processes)


def is_served(path: Path) -> bool:
    """Return whether the directory has an agent that can read this user's rings."""
    with contextlib.suppress(OSError):
        directory = open_directory(path)
        try:
            fcntl.flock(directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return not _was_locked_by_strangers(_name_in_locks(directory), time.monotonic() // _HOLDERS_KNOWN_FOR_S)
        finally:
            os.close(directory)
    return False
