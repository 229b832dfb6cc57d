"""Three ways to learn when one of gloo's operations ends. Each returns the Work that the caller should get."""

from __future__ import annotations

import time
from typing import Any

from torch.distributed import Work

from . import _library

# A Work that is never waited for keeps its tensors alive, so only this many are followed at a time.
_MOST_UNWAITED = 1024
# gloo's thread aborts the process if it needs the GIL for a callback while the interpreter is shutting down.
_EXIT_PATIENCE_S = 1.0

_awaiting_callback: set[int] = set()
# C++ holds only its half of a Python Work. Without the other half, wait() would never return.
_unwaited: dict[int, _WatchedWork] = {}


def wait_here(boxed: Any, ticket: int) -> Any:
    """For a blocking collective. The caller's own wait() then returns at once."""
    outcome = _library.FAILED
    try:
        Work.unbox(boxed).wait()
        outcome = 0
    finally:
        _library.end(ticket, outcome)
    return boxed


def follow_future(boxed: Any, ticket: int) -> Any:
    try:
        _end_with(Work.unbox(boxed).get_future(), ticket)
    except RuntimeError:
        _library.end(ticket, _library.UNOBSERVABLE)
    return boxed


def follow_wait(boxed: Any, ticket: int, any_source: bool = False) -> Any:
    """For sends, receives and reduce-scatters, which have no future and must be waited for only once."""
    if len(_unwaited) >= _MOST_UNWAITED:
        _library.end(ticket, _library.UNOBSERVABLE)
        return boxed
    _unwaited[ticket] = _WatchedWork(Work.unbox(boxed), ticket, any_source)
    return _unwaited[ticket].boxed()


def let_callbacks_finish() -> None:
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    while _awaiting_callback and time.monotonic() < deadline:
        time.sleep(0.002)


def _end_with(future: Any, ticket: int) -> None:
    def on_done(done: Any) -> None:
        try:
            done.value()
            _library.end(ticket, 0)
        except Exception:
            _library.end(ticket, _library.FAILED)
        _awaiting_callback.discard(ticket)

    _awaiting_callback.add(ticket)
    future.add_done_callback(on_done)


class _WatchedWork(Work):
    def __init__(self, work: Work, ticket: int, any_source: bool) -> None:
        super().__init__()
        self._work, self._ticket, self._any_source = work, ticket, any_source

    def wait(self, *arguments: Any, **keywords: Any) -> bool:
        _library.wait(self._ticket)
        outcome = _library.FAILED
        try:
            completed = self._work.wait(*arguments, **keywords)
            if self._any_source:
                _library.received_from(self._ticket, self._work._source_rank())
            outcome = 0
            return completed
        finally:
            _library.end(self._ticket, outcome)
            _unwaited.pop(self._ticket, None)


def _forward(name: str) -> None:
    setattr(_WatchedWork, name, lambda self, *arguments: getattr(self._work, name)(*arguments))


for _name in vars(Work):
    if not _name.startswith(("__", "_pybind")) and _name not in ("wait", "boxed", "unbox"):
        _forward(_name)
