"""Finds the folders of another process's cgroups, in versions 1 and 2."""

import functools
import re
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MOUNTS_KEPT_S = 10.0


def folders(pid: int, controller: str) -> Iterator[tuple[int, Path]]:
    """Yield the version and folder of each mounted cgroup of the process that may have this controller."""
    try:
        memberships = Path(f"/proc/{pid}/cgroup").read_text(errors="surrogateescape")
        mounts = _mounts(int(time.monotonic() / _MOUNTS_KEPT_S))
    except OSError:
        return
    for controllers, path in re.findall(r"^[0-9]+:([^:\n]*):(.*)$", memberships, re.M):
        version = 2 if not controllers else 1 if controller in controllers.split(",") else None
        cgroup = PurePosixPath(path)
        for its_version, options, root, mount_point in mounts:
            # Both paths are relative to the agent's cgroup namespace, and use `..` for cgroups outside it.
            holds = its_version == version and (version == 2 or controller in options) and cgroup.is_relative_to(root)
            if holds and ".." not in (below := cgroup.relative_to(root)).parts:
                yield its_version, Path(mount_point, below)


@functools.lru_cache(1)
def _mounts(period: int) -> list[tuple[int, list[str], str, str]]:
    """Return the version, options, root cgroup and mount point of each hierarchy. A new `period` renews the cache."""
    found = []
    for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").split("\n")[:-1]:
        fields = line.split(" ")
        if version := {"cgroup": 1, "cgroup2": 2}.get(fields[-3]):
            found.append((version, fields[-1].split(","), _unescaped(fields[3]), _unescaped(fields[4])))
    return found


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
