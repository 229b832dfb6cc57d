"""SQLite's files hold stacks and the names of users' jobs, so only the analyzer's own user may open them."""

import contextlib
import os
import stat
from pathlib import Path

_OF_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_SUFFIXES = ("", "-wal", "-shm", "-journal")


def make_own_folder(folder: Path) -> None:
    """Make ccld's own folder, or close the one that an earlier release left open. A link leads to somebody else's."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not folder.is_symlink():
        _close_to_others(folder)


def create_closed(database: Path) -> None:
    """Make an empty database if there is none. SQLite gives its other files the same mode."""
    # An existing file is never opened here: closing it would drop the locks of this process's connections.
    with contextlib.suppress(OSError):  # SQLite reports what is wrong with the path
        os.close(os.open(database, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def close_files_to_others(database: Path) -> None:
    for suffix in _SUFFIXES:
        if (file := Path(f"{database}{suffix}")).is_file() and not file.is_symlink():
            _close_to_others(file)


def _close_to_others(path: Path) -> None:
    with contextlib.suppress(OSError):  # it has gone, or its file system has no modes
        status = path.stat()
        if status.st_mode & _OF_OTHERS and status.st_uid == os.geteuid():
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OF_OTHERS)
