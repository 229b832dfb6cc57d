"""The directory for a run's rings: either the node's shared one, or a private one that is removed after the run."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from ccld_probe.agent.ring.location import DEFAULT_DIRECTORY, DirectoryTaken, is_served, make_directory, take_directory

_PRIVATE_PREFIX = "ccld-run-"
# A younger private directory may belong to a `ccld run` that has not locked it yet.
_ABANDONED_AFTER_S = 60.0


def make_shared(path: Path) -> Path:
    make_directory(path)
    tempfile.TemporaryFile(dir=path).close()
    return path.absolute()


def make_private() -> Path:
    memory = DEFAULT_DIRECTORY.parent
    return Path(tempfile.mkdtemp(prefix=_PRIVATE_PREFIX, dir=memory if os.access(memory, os.W_OK) else None))


def is_private(path: Path) -> bool:
    return path.name.startswith(_PRIVATE_PREFIX)


def hold(directory: Path) -> None:
    """Lock a private directory as in use, until this process and the children that it forks later have exited."""
    with contextlib.suppress(OSError, DirectoryTaken):  # the job has already removed it
        take_directory(directory)


def remove_abandoned(beside: Path) -> None:
    """Remove the private directories left by this user's killed runs. Otherwise they use memory until a reboot."""
    for other in beside.parent.glob(_PRIVATE_PREFIX + "*"):
        with contextlib.suppress(OSError):
            status = other.lstat()
            old = time.time() - status.st_mtime > _ABANDONED_AFTER_S
            if old and status.st_uid == os.getuid() and not is_served(other):
                shutil.rmtree(other)
