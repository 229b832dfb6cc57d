"""The files of the ring directory, which any user may have filled with anything."""

import contextlib
import itertools
import os
import stat
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from ._location import open_directory
from ._ring import BadRing, Ring, lock_holder, open_regular

# A few milliseconds' worth. A larger directory is gone through over several looks.
NAMES_PER_LOOK = 2048


class Entry(NamedTuple):
    name: str
    inode: int  # as listed; it tells a file from an earlier one of that name


class Directory:
    """Names are looked up from a descriptor, so that a link put in the directory's place leads the agent nowhere."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self.laps = 0  # listings begun
        self._listing: Generator[Entry, None, None] | None = None

    def look(self) -> Iterator[Entry]:
        """The next of the files that are named like rings. It raises OSError if the directory cannot be listed."""
        listing, self._listing = self._listing or self._list(), None
        entries = list(itertools.islice(listing, NAMES_PER_LOOK))
        if len(entries) == NAMES_PER_LOOK:
            self._listing = listing
        return (entry for entry in entries if entry.name.endswith(".ring"))

    def status(self, entry: Entry) -> os.stat_result:
        if self._descriptor is None:
            raise FileNotFoundError
        return os.stat(entry.name, dir_fd=self._descriptor, follow_symlinks=False)

    def open(self, entry: Entry) -> Ring:
        return Ring(Path(entry.name), self._descriptor)

    def may_be_held(self, entry: Entry) -> bool:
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
        """With `file`, a device and an inode, only if the name is still that file's."""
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
        # Opened anew each time, since it may have been removed and made again.
        self.close()
        self._descriptor = open_directory(self._path)
        self.laps += 1
        with os.scandir(self._descriptor) as entries:
            for entry in entries:
                yield Entry(entry.name, entry.inode())
