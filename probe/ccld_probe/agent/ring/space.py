"""The share of a file system that rings may use. native/ring_space.c enforces it, and `ccld check` predicts it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from . import layout
from .directory import Directory

OWN_SHARE, TOTAL_SHARE = 8, 4
RINGS_IN_SHARE = 10
SPARED_BYTES = 16 << 20


def ring_bytes(space: os.statvfs_result) -> int:
    """Return the size that a new ring gets in this file system. A tmpfs without a size limit reports 0 blocks."""
    share = space.f_blocks * space.f_frsize // OWN_SHARE
    sizes = [layout.RECORDS_AT + records * layout.RECORD.itemsize for records in layout.LOG_LENGTHS]
    return max((size for size in sizes if not share or RINGS_IN_SHARE * size <= share), default=min(sizes))


def room_for_rings(directory: Path, space: os.statvfs_result) -> int | None:
    """Return how many more of this user's ranks can have a ring, or None if there is no limit."""
    if not space.f_blocks:
        return None
    live = dead = others = 0
    for status, locked in _rings_beside(directory):
        size = min(status.st_size, layout.SIZE)
        if status.st_uid != os.geteuid():
            others += size
        elif locked:
            live += size
        else:
            dead += size
    capacity, free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
    room = min(capacity // OWN_SHARE - live, capacity // TOTAL_SHARE - live - others, free + dead - SPARED_BYTES)
    return max(room, 0) // ring_bytes(space)


def _rings_beside(path: Path) -> Iterator[tuple[os.stat_result, bool]]:
    """Yield each ring that counts against this directory's share, and whether its rank may be alive."""
    path = Path(os.path.realpath(path))
    for folder in {path, path.parent / "ccld", *path.parent.glob("ccld-run-*")}:
        with contextlib.closing(Directory(folder)) as directory, contextlib.suppress(OSError):
            if folder == path or (not folder.is_symlink() and folder.stat().st_dev == path.parent.stat().st_dev):
                for entry in directory.list_next():
                    yield directory.status(entry), directory.may_be_locked(entry)
