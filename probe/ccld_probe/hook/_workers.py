"""Notes the death of a DataLoader's worker when PyTorch finds it, whatever the job then does with the error."""

from __future__ import annotations

import functools
import re
import signal
import sys
from typing import Any

from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from . import _library

_MESSAGE = "DataLoader worker (pid"
# DataLoader worker (pid 4012) is killed by signal: Bus error. It is possible that ...
# DataLoader worker (pid 4012) exited unexpectedly with exit code 3. Details are lost ...
_DEATH = re.compile(r"\(pid (\d+)\) (?:is killed by signal: ([^.]+)|exited unexpectedly with exit code (\d+))")

# The latest worker died of a signal that the rank handles, such as a SIGTERM that was sent to the whole job.
told_to_end = False


def watch() -> None:
    """PyTorch finds a dead worker in its handler of SIGCHLD. Off the main thread, it looks when a batch is late."""
    check = signal_handling._error_if_any_worker_fails  # type: ignore[attr-defined]
    mark = _MultiProcessingDataLoaderIter._mark_worker_as_unavailable

    def check_and_note() -> None:
        try:
            check()
        except RuntimeError as error:
            if death := _DEATH.search(str(error)):
                numbers = {signal.strsignal(number): number for number in signal.valid_signals()}
                _note(int(death[1]), int(death[3]) if death[3] else -numbers.get(death[2], 0))
            raise

    @functools.wraps(mark)
    def mark_and_note(self: Any, worker_id: int, shutdown: bool = False) -> None:
        # Not `exitcode`, which would reap the worker before PyTorch has seen its death.
        process = getattr(self._workers[worker_id], "_popen", None)
        if not shutdown and process is not None and process.returncode is not None:
            _note(process.pid, process.returncode)
        mark(self, worker_id, shutdown)

    signal_handling._error_if_any_worker_fails = check_and_note  # type: ignore[attr-defined]
    _MultiProcessingDataLoaderIter._mark_worker_as_unavailable = mark_and_note  # type: ignore[method-assign]


def is_death(error: BaseException) -> bool:
    """Return whether this is the error that PyTorch raises for a dead worker."""
    return type(error) is RuntimeError and any(
        isinstance(part, str) and part.startswith(_MESSAGE) for part in error.args
    )


def _note(pid: int, status: int) -> None:
    """`status` is an exit status, or minus a signal's number."""
    global told_to_end
    told_to_end = -status in signal.valid_signals() and callable(signal.getsignal(-status))
    if getattr(sys, "last_value", None) is None:  # workers often crash while a failed rank exits
        _library.worker_lost(pid, status)
