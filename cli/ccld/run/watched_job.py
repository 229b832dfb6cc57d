"""The watcher's view of the job. The parent reports the job's end, and if the parent is killed, the pid is polled."""

import contextlib
import logging
import os
import select
import signal
import socket
import threading
import time

import psutil

from .parent import JOB_SUCCEEDED, StopState

_log = logging.getLogger("ccld")
_POLL_S = 1.0


class WatchedJob:
    def __init__(self, pid: int, line: socket.socket) -> None:
        self.ended, self.succeeded = threading.Event(), False
        self._pid, self._line, self._parent = pid, line, os.getppid()
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)
        threading.Thread(target=self._await_end, name="ccld-job", daemon=True).start()

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._process and self._is_running():
                return [self._process, *self._process.children(recursive=True)]
        return []

    def tell_parent(self, state: StopState) -> None:
        with contextlib.suppress(OSError):
            self._line.send(state.value, socket.MSG_DONTWAIT)  # the parent may be suspended along with the job

    def _await_end(self) -> None:
        message = b""
        with contextlib.suppress(OSError):
            while not select.select([self._line], [], [], _POLL_S)[0]:
                if not self._is_running() and os.getppid() == self._parent:
                    os.kill(self._parent, signal.SIGCONT)  # it may have been suspended with the job, and not resumed
            message = self._line.recv(1)
        if not message:
            time.sleep(_POLL_S)  # whoever killed the parent may be about to kill the job
            if self._is_running():
                _log.warning("`ccld run` was killed. Its job continues as process %d, and is still watched.", self._pid)
            while self._is_running():
                time.sleep(_POLL_S)
        self.succeeded = message == JOB_SUCCEEDED
        self.ended.set()

    def _is_running(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(self._process and self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE)
        return False
