"""Sets the watcher's process apart from the job. The parent imports this, so it loads its libraries late."""

import contextlib
import ctypes
import enum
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

from .. import _messages
from .._errors import BadInput
from . import process, ring_directory
from .options import RunOptions

_log = logging.getLogger("ccld")

JOB_SUCCEEDED, JOB_FAILED = b"0", b"1"  # all that the parent tells the watcher
# These keep their usual effect. Every other signal is meant for the job, and the watcher must outlast that.
_CRASHES = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS, signal.SIGTRAP}
_M_ARENA_MAX = -8
_failing = threading.Lock()


class StopState(bytes, enum.Enum):
    """All that the watcher tells the parent."""

    NONE = b"n"
    ORDERED = b"o"
    STOPPING = b"s"


def main(options: RunOptions, token: str, directory: Path, job: int, line: socket.socket, *, private: bool) -> None:
    """Watch the job to its end. A failure costs one warning, from here or else from the parent."""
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
        Path("/proc/self/oom_score_adj").write_text("1000")  # where memory runs out, the kernel kills this one first
    # C libraries write to descriptor 2 by themselves, at length. Only ccld's own lines belong in the job's log.
    encoding = sys.stderr.encoding if sys.stderr else None
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, encoding=encoding, errors="replace")
    process.point_at_null(2)
    _messages.log_to_stderr(logging.WARNING)
    warnings.simplefilter("ignore")
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)  # or each thread reserves 64 MB of what `ulimit -v` allows
    # The job's settings are not for the watcher: numpy would start a thread for each of the job's cores.
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    os.environ.pop("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", None)


def _give_up(error: BaseException | None) -> NoReturn:
    with _failing:
        reason = str(error) if isinstance(error, BadInput) else f"the watcher failed with {error!r}."
        _log.warning("%s This job goes on, unwatched by `ccld run`.", reason)
        os._exit(0)
