"""Keeps SQLite's files private to the analyzer's user, because they hold stacks and the names of users' jobs."""

import contextlib
import os
import stat
from pathlib import Path

_OF_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_SUFFIXES = ("", "-wal", "-shm", "-journal")


def make_own_folder(folder: Path) -> None:
    """Create ccld's state folder as private, or make it so. A symbolic link is left alone: its target may be shared."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not folder.is_symlink():
        _make_private(folder)


def create_private(database: Path) -> None:
    """Create an empty database file with mode 600 if there is none. SQLite gives its other files the same mode."""
    # An existing file is never opened here: closing it would drop the locks of this process's connections.
    with contextlib.suppress(OSError):  # SQLite reports what is wrong with the path
        os.close(os.open(database, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def make_files_private(database: Path) -> None:
    for suffix in _SUFFIXES:
        if (file := Path(f"{database}{suffix}")).is_file() and not file.is_symlink():
            _make_private(file)


def _make_private(path: Path) -> None:
    with contextlib.suppress(OSError):  # the file was deleted, or its file system has no modes
        status = path.stat()
        if status.st_mode & _OF_OTHERS and status.st_uid == os.geteuid():
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OF_OTHERS)
