"""Detects that a process's cgroup is frozen, as by `docker pause`. In /proc such a process only seems asleep."""

import contextlib
import functools
import re
import time
from pathlib import Path, PurePosixPath

from . import proc

_MOUNTS_KEPT_S = 10.0
# For each type of file system: the state file, and its contents if the cgroup or an ancestor is frozen.
_FROZEN_STATES = {"cgroup": ("freezer.state", (b"FROZEN", b"FREEZING")), "cgroup2": ("cgroup.events", (b"frozen 1",))}

# The kernel functions in which cgroup v2 parks a frozen thread. The first may be inlined into the second.
_V2_TRAPS = (b"do_freezer_trap", b"get_signal")


def is_frozen(pid: int) -> bool:
    # An agent in a pod has only its own cgroup mounted, but may see where the process sleeps.
    with contextlib.suppress(OSError):
        if proc.read_line(f"/proc/{pid}/wchan").startswith(_V2_TRAPS):
            return True
    try:
        memberships = Path(f"/proc/{pid}/cgroup").read_text(errors="surrogateescape")
        mounts = _mounts(int(time.monotonic() / _MOUNTS_KEPT_S))
    except OSError:
        return False
    for controllers, path in re.findall(r"^[0-9]+:([^:\n]*):(.*)$", memberships, re.M):
        kind = "cgroup2" if not controllers else "cgroup" if "freezer" in controllers.split(",") else None
        if kind and _says_frozen(kind, PurePosixPath(path), mounts):
            return True
    return False


def _says_frozen(kind: str, cgroup: PurePosixPath, mounts: list[tuple[str, str, str]]) -> bool:
    name, states = _FROZEN_STATES[kind]
    for its_kind, root, mount_point in mounts:
        # Both paths are relative to the agent's cgroup namespace, and use `..` for cgroups outside it.
        if its_kind == kind and cgroup.is_relative_to(root) and ".." not in (below := cgroup.relative_to(root)).parts:
            with contextlib.suppress(OSError):  # the root cgroup has no such file, and a mount may be covered
                state = proc.read_line(f"{mount_point}/{below}/{name}")
                return any(frozen in state for frozen in states)
    return False


@functools.lru_cache(1)
def _mounts(period: int) -> list[tuple[str, str, str]]:
    """Return the type, root cgroup and mount point of each freezer hierarchy. A new `period` renews the cache."""
    found = []
    for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").split("\n")[:-1]:
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and "freezer" in options):
            found.append((kind, _unescaped(fields[3]), _unescaped(fields[4])))
    return found


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
