"""Checks whether ranks can create their rings, by the rules of native/ring_file.c, and whether an agent reads them."""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import resource
import stat
import tempfile
from pathlib import Path

from ccld_probe.agent.ring.location import is_served, open_directory
from ccld_probe.agent.ring.space import OWN_SHARE, SPARED_BYTES, ring_bytes, room_for_rings

from ..output.messages import counted
from .result import Result, failed, ok, skipped, together, warning

_ELSEWHERE = "set CCLD_RING_DIR to a writable directory in memory"
_CURES: dict[int | None, str] = {
    errno.ENOSPC: "Remove files there",
    errno.EDQUOT: "Remove files there",
    errno.EROFS: "Mount it read-write",
    errno.EACCES: "Have its owner run `chmod 1777` on it",
    errno.ENAMETOOLONG: "Shorten its name",
    errno.ENOTDIR: "Move the file that has the directory's name",
}
_IN_MEMORY = "tmpfs", "ramfs", "devtmpfs"


def check_rings(directory: Path, ranks: int) -> Result:
    """Check that this many ranks could create rings in a directory.

    This leaves no trace: it creates no directory, and its test ring has no name that an agent could find.
    """
    place = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    try:
        with contextlib.suppress(FileNotFoundError):
            os.close(open_directory(directory))
        space = os.statvfs(place)
        size, room = ring_bytes(space), room_for_rings(directory, space)
        if resource.getrlimit(resource.RLIMIT_FSIZE)[0] in range(size):
            return failed(f"The file size limit is below the {_mib(size)} of a ring.", "Raise it with `ulimit -f`.")
        if room is not None and room < ranks and place.is_dir() and not space.f_flag & os.ST_RDONLY:
            return _full(directory, space, room, ranks)
        _try_a_ring(place, size)
        problems = _location_problems(directory, place)
    except OSError as error:
        cure = _CURES.get(error.errno, "Put a directory with mode 1777 in its place")
        where = directory if place == directory else f"{directory}, under {place}"
        return failed(f"No ring can be written in {where} ({error.strerror}).", f"{cure}, or {_ELSEWHERE}.")
    state = "is writable" if place == directory else "can be created"
    state += f", with room for {counted(room, 'ring')}" if room else ""
    return together(problems or [ok(f"{directory} {state}.")])


def check_agent(directory: Path, *, expected: bool) -> Result:
    if is_served(directory):
        return ok(f"An agent serves {directory}.")
    if not expected:
        return skipped(f"No agent serves {directory}. `ccld run` starts its own.")
    return warning(
        f"No agent run by root or this user serves {directory}, so only jobs under `ccld run` are watched.",
        "Start `ccld agent` as root on this node, or `systemctl start ccld-agent`.",
    )


def _full(directory: Path, space: os.statvfs_result, room: int, ranks: int) -> Result:
    state = f"has room for only {room} of this node's {ranks} ranks" if room else "is full"
    return failed(
        f"{directory} {state}: {_mib(space.f_bavail * space.f_frsize)} of {_mib(space.f_blocks * space.f_frsize)} are "
        f"free. A ring takes {_mib(ring_bytes(space))}. Rings take at most 1/{OWN_SHARE} of a file system, and leave "
        f"{_mib(SPARED_BYTES)} free.",
        f"Free space there or enlarge it, or {_ELSEWHERE}.",
    )


def _try_a_ring(place: Path, size: int) -> None:
    with tempfile.TemporaryFile(dir=place, prefix=".ccld-check-") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.posix_fallocate(file.fileno(), 0, size)
        mmap.mmap(file.fileno(), size).close()


def _location_problems(directory: Path, place: Path) -> list[Result]:
    status, problems = place.stat(), []
    if place == directory and not os.geteuid() and not status.st_mode & stat.S_IWOTH:
        # Root can write anywhere, so the test ring does not show that other users' jobs can.
        severity = warning if status.st_mode & (stat.S_IWUSR | stat.S_IWGRP) else failed
        seen = f"{directory} has mode {stat.S_IMODE(status.st_mode):o}, so it is not writable for other users' jobs."
        problems.append(severity(seen, f"Run `chmod 1777 {directory}`."))
    if place not in (directory, directory.parent):
        seen = f"{directory.parent} does not exist. An agent or `ccld run` would create it, but a rank does not."
        problems.append(warning(seen, f"Start the agent first, or run `mkdir -p -m 1777 {directory}`."))
    # 31 26 0:27 / /dev/shm rw,nosuid,nodev shared:3 - tmpfs tmpfs rw
    mount = rf"^\d+ \d+ {os.major(status.st_dev)}:{os.minor(status.st_dev)} .* - (\S+)"
    found = re.search(mount, Path("/proc/self/mountinfo").read_text(errors="replace"), re.MULTILINE)
    if found and found[1] not in _IN_MEMORY:
        seen = f"{directory} is on {found[1]}, so a rank may have to wait while its ring is written to disk."
        problems.append(warning(seen, "Set CCLD_RING_DIR to a directory in memory, such as /dev/shm/ccld."))
    return problems


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.1f}".removesuffix(".0") + " MiB"
