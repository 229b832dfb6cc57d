"""The ring directory, the lock on it that says an agent serves it, and the file that turns probes off."""

import contextlib
import fcntl
import os
import time
from pathlib import Path

DEFAULT_DIRECTORY = Path("/dev/shm/ccld")
# Probes and `ccld run` hold the lock for an instant, to see whether anybody else does.
_LOCK_PATIENCE_S = 1.0


class DirectoryTaken(Exception):
    pass


def make_directory(path: Path) -> None:
    """Every user's ranks write here, as in /tmp."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.mkdir()
        path.chmod(0o1777)


def off_switch(directory: Path) -> Path | None:
    """The file that keeps this user's ranks from making rings, as native/surroundings.c looks for it."""
    for folder in (Path("/etc/ccld"), DEFAULT_DIRECTORY, directory):
        with contextlib.suppress(OSError):
            if (folder / "off").lstat().st_uid in (0, os.geteuid(), os.stat(os.devnull).st_uid):
                return folder / "off"
    return None


def take_directory(path: Path) -> int:
    """Marks the directory as served for as long as the returned descriptor is open."""
    make_directory(path)
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    deadline = time.monotonic() + _LOCK_PATIENCE_S
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return directory
        time.sleep(0.02)
    os.close(directory)
    raise DirectoryTaken(path)


def is_served(path: Path) -> bool:
    with contextlib.suppress(OSError):
        directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(directory)
    return False
