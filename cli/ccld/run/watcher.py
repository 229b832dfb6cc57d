"""Isolates the watcher process from the job. The parent imports this module, so it loads libraries after the fork."""

import contextlib
import ctypes
import logging
import os
import shutil
import signal
import socket
import sys
import threading
import warnings
from pathlib import Path
from typing import NoReturn

from ..errors import BadInput
from ..output import messages
from . import process, ring_directory
from .options import RunOptions

_log = logging.getLogger("ccld")

# These signals keep their usual effect. All others are meant for the job, and the watcher ignores them.
_CRASHES = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS, signal.SIGTRAP}
_M_ARENA_MAX = -8
_failing = threading.Lock()


def main(options: RunOptions, token: str, directory: Path, job: int, line: socket.socket, *, private: bool) -> None:
    """Watch the job until it ends. If the watcher fails, the user gets one warning, from here or from the parent."""
    _isolate()
    threading.excepthook = lambda failure: _give_up(failure.exc_value)
    try:
        if private:
            ring_directory.remove_abandoned(directory)
        from . import watch

        watch.watch(options, token, directory, job, line)
    except Exception as error:
        _give_up(error)
    if private:  # the parent may have been killed
        shutil.rmtree(directory, ignore_errors=True)


def _isolate() -> None:
    os.setsid()
    for number in process.ALL_SIGNALS - {signal.SIGCHLD}:
        signal.signal(number, signal.SIG_DFL if number in _CRASHES else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, kill the watcher first
    # C libraries write long logs to descriptor 2. Only ccld's own lines belong in the job's log.
    encoding = sys.stderr.encoding if sys.stderr else None
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, encoding=encoding, errors="replace")
    process.point_at_null(2)
    messages.log_to_stderr(logging.WARNING)
    warnings.simplefilter("ignore")
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)  # otherwise each thread reserves 64 MB of the `ulimit -v` limit
    # Override the job's settings, or numpy would start a thread for each of the job's cores.
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    os.environ.pop("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", None)


def _give_up(error: BaseException | None) -> NoReturn:
    with _failing:
        reason = str(error) if isinstance(error, BadInput) else f"the watcher failed with {error!r}."
        _log.warning("%s This job continues, unwatched by `ccld run`.", reason)
        os._exit(0)
