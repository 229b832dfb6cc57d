"""A thread that looks after a rank on NCCL while it makes no call. It asks PyTorch, and never CUDA."""

from __future__ import annotations

import atexit
import os
import threading

from . import _bypass, _completions, _groups, _library, _sampling, _stream_waits, _threads

# An agent takes a rank for resting after about twice this.
_LOOK_EVERY_S = 0.25

_stopping = threading.Event()
_thread: threading.Thread | None = None


def start() -> None:
    global _thread
    if _thread is None and _threads.are_scarce():
        _library.group_lost()  # its waits go unseen, so it must not be convicted
        _library.warn(f"{_threads.SCARCE}, so ccld starts no thread, and this job is only partly watched.".encode())
    elif _thread is None:
        _thread = threading.Thread(target=_look_out, name="ccld-lookout", daemon=True)
        atexit.register(_stop, os.getpid())
        _thread.start()


def _stop(pid: int) -> None:
    """A thread that comes back from torch while the interpreter shuts down aborts the process."""
    if pid == os.getpid() and _thread is not None and _thread.is_alive():
        _stopping.set()
        _thread.join(1)
        _completions.set_off()
        _stream_waits.let_all_go()


def _look_out() -> None:
    seen, timed_out = -1, False
    try:
        while not _stopping.wait(_LOOK_EVERY_S):
            _bypass.look()
            resting, seen = seen == _completions.step_launches, _completions.step_launches
            if resting or timed_out:
                timed_out = _look(timed_out)
    except Exception as error:
        _library.lose_sight(error)


def _look(had_timed_out: bool) -> bool:
    """Return whether the watchdog has given up on an operation of a group that is still there."""
    timed_out = list(filter(_has_timed_out, _groups.on_nccl()))
    if timed_out and not had_timed_out:
        # It aborts the kernels next, and they then seem to have ended.
        _sampling.suspend()
        _completions.review()
        _completions.fail(timed_out)
        _library.note(_library.TIMED_OUT)
    elif not timed_out:
        _sampling.resume()
        _completions.review()
    return bool(timed_out)


def _has_timed_out(communicator: _groups.Communicator) -> bool:
    get_error = getattr(_groups.nccl_backend(communicator.process_group()), "get_error", None)
    try:
        return get_error is not None and get_error().name in ("TIMEOUT", "COMM_ERROR")
    except RuntimeError:  # the backend keeps no such state
        return False
