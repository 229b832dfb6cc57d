"""Puts a Python kernel in front of one of torch's operators.

The key is BackendSelect: a kernel on the CPU key would keep the GIL while it takes gloo's lock, and deadlock.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

LATER_KEYS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_libraries: dict[str, Any] = {}  # a Library takes its kernels away when it is collected


def put_in_front(overload: Any, kernel: Callable[..., Any]) -> None:
    hide_from_dynamo(kernel)
    if overload.namespace not in _libraries:
        _libraries[overload.namespace] = torch.library.Library(overload.namespace, "IMPL")
    _libraries[overload.namespace].impl(overload, kernel, "BackendSelect", with_keyset=True)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """After a graph break Dynamo would trace the function itself. Importing torch._dynamo to stop it takes seconds."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        vars(frames)["skip_code"](function.__code__)
