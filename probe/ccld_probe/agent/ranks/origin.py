"""Finds the tenant whose process writes a ring. It asks the kernel, because a ring can claim anything.

One user can have many uids and namespaces, and must still count as one tenant. The namespaces of the agent and of pid 1
are taken to be the host's.
"""

import contextlib
import fcntl
import os
import pwd
import re
import struct
from pathlib import Path
from typing import NamedTuple

from .. import proc

# From linux/nsfs.h.
_NS_GET_PARENT, _NS_GET_OWNER_UID = 0xB702, 0xB704
# A pod's id, as the kubelet's two cgroup drivers spell it. The kubelet names a folder NAMESPACE_POD_ID for each pod.
_POD = re.compile(r"[/-]pod([0-9a-f_-]{32,36})")
_POD_LOGS = Path("/proc/1/root/var/log/pods")
_SUBORDINATE_UIDS = Path("/etc/subuid")


class Origin(NamedTuple):
    tenant: str = ""  # `user:UID` or `namespace:NAME`; empty where that cannot be established
    host_root: bool = False  # it runs as root, outside any container


def find_origin(writer: proc.Process) -> Origin:
    """Return the tenant of the process that holds a ring's lock and runs as the ring's owner."""
    try:
        origin = Origin() if writer.user is None else _origin(writer.pid, writer.user)
    except OSError:
        return Origin()
    return origin if proc.describe(writer.pid) == writer else Origin()


def _origin(pid: int, user: int) -> Origin:
    own_users = _namespace(pid, "user") == _namespace("self", "user")
    if not own_users and (creator := _creator_of_user_namespace(pid)):
        return Origin(_as_user(creator))
    # Any container that it is in was made by root.
    on_host = own_users and _namespace(pid, "pid") == _namespace("self", "pid") and _has_host_mounts(pid)
    if not on_host and (pod := _pod(pid)) not in (None, _pod("self")):
        # A pod's author chooses its uid.
        folders = (name for name in os.listdir(_POD_LOGS) if name.endswith(f"_{pod}"))
        return Origin(next((f"namespace:{name.partition('_')[0]}" for name in folders), ""))
    return Origin(_as_user(user if own_users else 0), on_host and user == 0)


def _namespace(pid: int | str, kind: str) -> int:
    return os.stat(f"/proc/{pid}/ns/{kind}").st_ino


def _has_host_mounts(pid: int) -> bool:
    """Return whether the process shares mounts with the agent or with pid 1. systemd gives the agent its own."""
    return any(_namespace(pid, "mnt") == _namespace(other, "mnt") for other in ("self", 1))


def _creator_of_user_namespace(pid: int) -> int:
    """Return the uid that created the outermost user namespace between the agent's and the process's."""
    host, creator = _namespace("self", "user"), 0
    with contextlib.ExitStack() as opened:
        namespace = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
        opened.callback(os.close, namespace)
        while os.fstat(namespace).st_ino != host:
            (creator,) = struct.unpack("I", fcntl.ioctl(namespace, _NS_GET_OWNER_UID, bytes(4)))
            namespace = fcntl.ioctl(namespace, _NS_GET_PARENT)
            opened.callback(os.close, namespace)
    return creator


def _cgroups(pid: int | str) -> str:
    return Path(f"/proc/{pid}/cgroup").read_text(errors="replace")


def _pod(pid: int | str) -> str | None:
    found = _POD.search(_cgroups(pid))
    return found[1].replace("_", "-") if found else None


def _as_user(uid: int) -> str:
    """Return `user:UID` for a uid. A subordinate uid counts as its owner, who can run as it through a setuid file."""
    with contextlib.suppress(FileNotFoundError):
        ranges = re.findall(r"^([^:\n]+):([0-9]+):([0-9]+)$", _SUBORDINATE_UIDS.read_text(errors="replace"), re.M)
        for holder, first, count in ranges:
            if 0 <= uid - int(first) < int(count):
                with contextlib.suppress(KeyError):  # it is a number already, or the account has gone
                    holder = pwd.getpwnam(holder).pw_uid
                return f"user:{holder}"
    return f"user:{uid}"
