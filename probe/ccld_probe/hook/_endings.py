"""Notes how a rank comes to leave: at the end of its work, or with an exception."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import time

from . import _futures, _library, _ray, _workers
from ._signals import raised_by_handler

# gloo's thread takes the GIL to free a finished operation's tensors, and aborts the process if the interpreter is by
# then shutting down. That race is torch's own, but the hook gives more tensors a Python half, so it lets gloo go first.
_EXIT_YIELD_S = 0.05


def watch() -> None:
    _workers.watch()
    atexit.register(_at_exit, os.getpid())
    # multiprocessing catches its workers' exceptions, and a forked worker ends without atexit.
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _at_workers_end, exitpriority=0)


def note_destruction() -> None:
    """Of the world. Clean-up can block, or the launcher can cut it short, before an exception has reached the top."""
    if _note_end_under_ray():
        return
    # A rank that handles SIGTERM may have been told to leave.
    if sys.exc_info()[1] is None and not callable(signal.getsignal(signal.SIGTERM)):
        _library.departure(_library.ORDERLY)
    _note_exception()


def _note_end_under_ray() -> bool:
    """Ray Train catches a worker's exception, destroys the world of every worker, and then kills them all."""
    if (error := _ray.caught_error()) is not None:
        _futures.collect()
        _note_cause(error)
        _library.exception(type(error).__name__.encode(), False)
    elif _ray.is_training():  # it is being ended because of another worker
        _library.exception(b"", True)
    else:
        return False
    return True


def _at_workers_end() -> None:
    _note_exception()
    _library.exiting()


def _note_exception() -> None:
    _futures.collect()
    error = sys.exc_info()[1]
    while isinstance(error, SystemExit):  # torch's spawn turns every exception into one
        error = error.__context__ if error.code else None
    if error is not None and _was_told_to_end(error):
        _library.exception(type(error).__name__.encode(), True)
    elif error is not None:
        _note_cause(error)
        _library.raising(type(error).__name__.encode())


def _was_told_to_end(error: BaseException) -> bool:
    """PyTorch raises from its handler of SIGCHLD when a worker dies. That signal does not ask the rank to end."""
    chain = [error]
    while (earlier := chain[-1].__context__) is not None and id(earlier) not in map(id, chain):
        chain.append(earlier)
    if not any(map(_workers.is_death, chain)):
        return raised_by_handler(error)
    return _workers.told_to_end or any(raised_by_handler(link, besides=signal.SIGCHLD) for link in chain)


def _note_cause(error: BaseException) -> None:
    """The launcher may end this rank before the failure of its operation has been seen."""
    for link in (error, error.__context__):
        if isinstance(link, RuntimeError) and any(
            isinstance(part, str) and "gloo/transport" in part for part in link.args
        ):
            _library.departure(_library.LET_DOWN)


def _at_exit(pid: int) -> None:
    uncaught = getattr(sys, "last_value", None)
    if uncaught is None:
        _library.exiting()
    else:
        _note_cause(uncaught)
        _library.exception(type(uncaught).__name__.encode(), _was_told_to_end(uncaught))
    if pid == os.getpid():
        _futures.stop()
        time.sleep(_EXIT_YIELD_S)
