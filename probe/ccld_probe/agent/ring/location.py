"""The ring directory's path, the lock that shows an agent is reading it, and the file that turns probes off."""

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

from .. import proc

_log = logging.getLogger("ccld.agent")

DEFAULT_DIRECTORY = Path("/dev/shm/ccld")
# How long to retry the lock. Probes and `ccld run` take it for an instant, to test for an agent.
_LOCK_TIMEOUT_S = 1.0
# Reading /proc/locks briefly blocks every file lock on the host, and `ccld run` asks once a second.
_HOLDERS_CACHED_S = 30.0


class DirectoryTaken(Exception):
    """Another agent already reads this ring directory."""


def make_directory(path: Path) -> None:
    """Create the ring directory if it is missing, with the mode of /tmp so that every user's ranks can write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.mkdir()
        directory = open_directory(path)
        try:
            os.fchmod(directory, 0o1777)
        finally:
            os.close(directory)


def open_directory(path: Path) -> int:
    """Open a directory. Follow a symlink only if root or this user owns it: anybody can put one in /dev/shm."""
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
    """Return the uids of root and this user. Inside a user namespace, the host's root is the owner of /dev/null."""
    return 0, os.geteuid(), os.stat(os.devnull).st_uid


def off_switch(directory: Path) -> Path | None:
    """Return the `off` file that disables this user's probes, if any. native/surroundings.c has the same search."""
    for folder in (Path("/etc/ccld"), DEFAULT_DIRECTORY, directory):
        with contextlib.suppress(OSError):
            if (folder / "off").lstat().st_uid in _trusted_users():
                return folder / "off"
    return None


def take_directory(path: Path) -> int:
    """Lock the directory to show that an agent reads it. The lock lasts until the returned descriptor is closed."""
    make_directory(path)
    directory = open_directory(path)
    if path == DEFAULT_DIRECTORY and not os.geteuid():
        # The first user to run a job created it, and as its owner could remove everybody's rings.
        with contextlib.suppress(OSError):
            os.fchown(directory, 0, 0)
            os.fchmod(directory, 0o1777)
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return directory
        time.sleep(0.02)
    if not os.geteuid() and _is_locked_by_other_users(_name_in_locks(directory), time.monotonic()):
        _log.warning("another user's process has the lock on %s. This agent reads the directory anyway.", path)
        return directory
    os.close(directory)
    raise DirectoryTaken(path)


def _name_in_locks(directory: int) -> str:
    status = os.fstat(directory)
    return f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"


@functools.lru_cache(16)  # a new `_period` renews the answer
def _is_locked_by_other_users(file: str, _period: float) -> bool:
    """Return whether every holder of the lock is an untrusted user, who cannot read this user's rings."""
    holders = []
    with contextlib.suppress(OSError):
        # 1: FLOCK  ADVISORY  WRITE 2560 00:1a:7 0 EOF
        holders = re.findall(rf": FLOCK +\w+ +\w+ (\d+) {file} ", Path("/proc/locks").read_text())
    processes = [proc.describe(int(pid)) for pid in holders]
    # A holder that we cannot see, as from inside a container, is assumed to be the host's agent.
    return bool(processes) and all(process and process.user not in _trusted_users() for process in processes)


def is_served(path: Path) -> bool:
    """Return whether the directory has an agent that can read this user's rings."""
    with contextlib.suppress(OSError):
        directory = open_directory(path)
        try:
            fcntl.flock(directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return not _is_locked_by_other_users(_name_in_locks(directory), time.monotonic() // _HOLDERS_CACHED_S)
        finally:
            os.close(directory)
    return False
