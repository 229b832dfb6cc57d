"""Lists, opens and removes files in the ring directory, where any user may have put anything."""

import contextlib
import itertools
import os
import stat
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from .location import open_directory
from .reader import BadRing, Ring, lock_holder, open_regular

# Listing this many names takes a few milliseconds. A larger directory is listed over several calls.
NAMES_PER_LISTING = 2048


class Entry(NamedTuple):
    name: str
    inode: int  # distinguishes the file from an earlier one of the same name


class Directory:
    """The ring directory, accessed by descriptor so that replacing it with a symlink cannot redirect the agent."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self.listings = 0  # how many times a listing has started from the top
        self._listing: Generator[Entry, None, None] | None = None

    def list_next(self) -> Iterator[Entry]:
        """Continue the listing, and return the next files named *.ring. Raise OSError if listing fails."""
        listing, self._listing = self._listing or self._list(), None
        entries = list(itertools.islice(listing, NAMES_PER_LISTING))
        if len(entries) == NAMES_PER_LISTING:
            self._listing = listing
        return (entry for entry in entries if entry.name.endswith(".ring"))

    def status(self, entry: Entry) -> os.stat_result:
        if self._descriptor is None:
            raise FileNotFoundError
        return os.stat(entry.name, dir_fd=self._descriptor, follow_symlinks=False)

    def open(self, entry: Entry) -> Ring:
        return Ring(Path(entry.name), self._descriptor)

    def may_be_locked(self, entry: Entry) -> bool:
        try:
            if not stat.S_ISREG(self.status(entry).st_mode):
                return False
            file = open_regular(Path(entry.name), self._descriptor)
            try:
                return lock_holder(file) is not None
            finally:
                os.close(file)
        except (BadRing, OSError):
            return True

    def remove(self, entry: Entry, file: tuple[int, int] | None = None) -> None:
        """Remove a file if permitted. Given `file` (device, inode), do so only if the name still refers to it."""
        with contextlib.suppress(OSError):  # another user's, in a sticky directory
            status = self.status(entry)
            if file in (None, (status.st_dev, status.st_ino)):
                os.unlink(entry.name, dir_fd=self._descriptor)

    def close(self) -> None:
        if self._listing is not None:
            self._listing.close()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = self._listing = None

    def _list(self) -> Generator[Entry, None, None]:
        # Reopen the directory each time, since it may have been removed and created again.
        self.close()
        self._descriptor = open_directory(self._path)
        self.listings += 1
        with os.scandir(self._descriptor) as entries:
            for entry in entries:
                yield Entry(entry.name, entry.inode())
