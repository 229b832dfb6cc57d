"""Notes the times in which the rank computes on while gloo's operations may be running.

Such a time is known only once it is over. In a script it lasts until the next call or wait. In a backward pass it lasts
until the same pass calls again: after its last bucket, DDP waits in C++, where that cannot be seen.
"""

from __future__ import annotations

import time

import torch

from . import _futures, _roles

# By name, so that a rank which starts across an upgrade fails here, as the hook loads, and not in a collective.
from ._library import overlapped

_IN_SCRIPT = -1
_current_pass = torch._C._current_graph_task_id
_since_ns, _pass = 0, _IN_SCRIPT


def end(*, overlapping: bool = False) -> None:
    """Before a call or a wait. `overlapping`: it is a call that the rank may compute beside."""
    global _since_ns
    if _roles.in_background():
        return
    since_ns, _since_ns = _since_ns if _since_ns and _pass == _current_pass() else 0, 0
    if since_ns or overlapping:
        overlapped(since_ns)


def begin(*, overlapping: bool = False) -> None:
    """After that call or wait."""
    global _since_ns, _pass
    if _roles.in_background():
        return
    if overlapping or _futures.posted or (_pass != _IN_SCRIPT and _pass == _current_pass()):
        _since_ns, _pass = time.monotonic_ns(), _current_pass()
    else:
        _pass = _IN_SCRIPT
