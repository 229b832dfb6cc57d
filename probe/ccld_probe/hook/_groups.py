"""PyTorch's process groups, as communicators in the ring."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections import Counter
from typing import Any

from torch.distributed import distributed_c10d as c10d

from . import _futures, _library
from ._ranges import spell


class Group:
    def __init__(self, process_group: Any) -> None:
        key = id(process_group)
        # Weak, because keeping a group alive would keep its sockets, threads and GPU memory too.
        self.reference = weakref.ref(process_group, lambda _: _forget(key))
        config = c10d._world.pg_backend_config[process_group]
        self.backends = dict(pair.split(":") for pair in config.split(",") if ":" in pair)
        name, description = process_group.group_name, getattr(process_group, "group_desc", "")
        self.label = (description if description not in ("", "undefined") else f"group {name}").encode()
        self._position = process_group.rank(), process_group.size()
        members = sorted(c10d._world.pg_group_ranks[process_group].items())
        # Names start again after destroy_process_group, and hashed names can recur before it.
        identity = hashlib.blake2b(repr((_worlds, name, members)).encode(), digest_size=8).digest()
        _uses[identity] += 1
        self._id = (int.from_bytes(identity, "little") + _uses[identity]) % 2**64
        self.number: int | None = None
        self._ranks = [rank for rank, _ in sorted(members, key=lambda member: member[1])]
        self._used: set[int | None] = set()
        # Known before its first operation, so that a member that never makes one can be named. NCCL's plugin
        # makes its own.
        if set(self.backends.values()) - {"nccl", "fake"}:
            self.open()

    def open(self) -> int:
        if self.number is None:
            self.number = _library.group_open(self._id, *self._position, self.label)
        return self.number

    def first_use(self, peer: int | None) -> bytes:
        """The ranks that a device's library may have to meet first: all, or for a transfer the two. Later, none."""
        if peer in self._used or (peer is not None and not 0 <= peer < len(self._ranks)):
            return b""
        self._used.add(peer)
        return spell(self._ranks if peer is None else [self._ranks[self._position[0]], self._ranks[peer]])


_groups: dict[int, Group] = {}
_uses: Counter[bytes] = Counter()
_worlds = 0
_refreshing = threading.RLock()


def _forget(key: int) -> None:
    group = _groups.pop(key, None)
    if group is not None and group.number:
        _futures.forget(group.number)
        _library.group_close(group.number)


def new_world() -> None:
    global _worlds
    _worlds += 1
    _uses.clear()


def refresh() -> None:
    """Brings the ring into line with the groups that PyTorch now has."""
    with _refreshing:
        current = {id(group): group for group in list(c10d._world.pg_group_ranks)}
        for key in [key for key in list(_groups) if key not in current]:
            _forget(key)
        for key, group in current.items():
            if key not in _groups and group in c10d._world.pg_backend_config:
                _groups[key] = Group(group)


def find(process_group: Any) -> Group | None:
    """None for a group made behind torch.distributed's back, which has no name that its members share."""
    group = _groups.get(id(process_group))
    if group is None and process_group in c10d._world.pg_group_ranks:
        refresh()
        group = _groups.get(id(process_group))
    return group
