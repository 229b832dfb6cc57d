"""Finds whether this process is a helper of a rank, as a checkpoint's saver is, from the rings of its ancestors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from . import _library

# A rank may start its helper through a shell, a fork server or a manager.
_GENERATIONS = 4


def note_side_world(rank: int, world_size: int, rendezvous: bytes) -> None:
    """Before the ring is made, have it marked if the world that this process is joining is beside an ancestor's."""
    if world_size < 0 and os.environ.get("WORLD_SIZE", "").isdigit():
        world_size = int(os.environ["WORLD_SIZE"])
    with contextlib.suppress(OSError, ValueError, IndexError):  # it has ended, or is another user's
        for pid in _ancestors():
            for path in _rings_of(pid):
                _library.compare_worlds(os.fsencode(path), pid, rank, world_size, rendezvous)


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    for _ in range(_GENERATIONS):
        if not pid:
            return
        yield pid
        with open(f"/proc/{pid}/stat", "rb") as file:
            # 48102 (python) S 48090 ...
            pid = int(file.read().rpartition(b")")[2].split()[1])


def _rings_of(pid: int) -> Iterator[str]:
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            name = os.path.basename(os.readlink(path := f"/proc/{pid}/fd/{descriptor}"))
            if name.startswith(f"{pid}-") and ".ring" in name:
                yield path
