"""The job's parent process. It waits for the job and forwards signals, whatever happens to the watcher."""

import contextlib
import enum
import logging
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence

from . import process
from .forwarding import Forwarder

_log = logging.getLogger("ccld")

STOPPED_STATUS = 124
# Timeouts are counted in ticks, so that time during which this process was suspended does not count.
_TICK_S = 0.5
# The parent resumes a suspended watcher after this. Someone who resumes the whole job gets to it sooner.
_WATCHER_STOPPED_TICKS = 4
# How long the watcher may take after the job ends, to read the rings, write the report and finish a stop.
_SHUTDOWN_TICKS = 80
# The shorter limit once the parent gets one of these signals, which may be the signal that ended the job.
_HURRIED_TICKS = 8
_ENDING = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM
# The parent sends one of these to the watcher when the job has ended.
JOB_SUCCEEDED, JOB_FAILED = b"0", b"1"


class StopState(bytes, enum.Enum):
    """How far `--on-hang stop` has got. The watcher sends this to the parent, which chooses the exit status by it."""

    NONE = b"n"
    ORDERED = b"o"  # the analyzer has asked for a stop, and may still cancel it
    STOPPING = b"s"


class Parent:
    def __init__(self, job: int, command: Sequence[str]) -> None:
        self.job, self._signals = job, Forwarder(job, command)
        self._watcher = 0
        self._watcher_stopped_for: int | None = None
        self._line, self._watchers_line = socket.socketpair()
        self._line.setblocking(False)
        self._status: int | None = None
        self._stop = StopState.NONE
        self._ticks_left = _SHUTDOWN_TICKS
        self._warned = False

    def start_watcher(self, work: Callable[[socket.socket], None]) -> None:
        def watch() -> None:
            # The witness and the watcher detect the parent's death when its socket closes, so keep no copy open.
            for descriptor in (self._line.fileno(), *self._signals.descriptors):
                os.close(descriptor)
            work(self._watchers_line)

        with self._watchers_line:
            try:
                self._watcher = process.fork("ccld-watcher", "ccld-watcher", watch)
            except OSError as error:
                self._warn(f"cannot start the watcher ({error.strerror}), so this job runs unwatched.")

    def wait(self) -> int:
        """Wait for the job and the watcher. Return the job's exit status, or minus the signal that killed it."""
        tick_at = time.monotonic() + _TICK_S
        while self._status is None or (self._watcher and self._ticks_left > 0):
            wake_at = min(tick_at, self._signals.next_due or tick_at)
            ready, _, _ = select.select(self._signals.descriptors, [], [], max(wake_at - time.monotonic(), 0))
            self._reap()
            if self._status is not None:
                if any(one.number in _ENDING for one in self._signals.read()):
                    self._ticks_left = min(self._ticks_left, _HURRIED_TICKS)
            elif ready or self._signals.next_due or self._signals.job_stopped_by:
                self._signals.pass_on()
            if time.monotonic() >= tick_at:
                tick_at = time.monotonic() + _TICK_S
                self._tick()
        if self._watcher:
            os.kill(self._watcher, signal.SIGKILL)
            self._warn("the watcher did not finish in time, so its last diagnoses and report may be missing.")
        self._read_stop_state()
        # If the job fails after a stop was ordered, another node's `ccld run` has stopped it.
        stopped = self._stop is StopState.STOPPING or (self._stop is StopState.ORDERED and self._status)
        return STOPPED_STATUS if stopped else self._status

    def _reap(self) -> None:
        """Handle every child that has changed state. As PID 1 in a container, this also reaps the job's orphans."""
        with contextlib.suppress(ChildProcessError):
            while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = change
                if pid == self.job:
                    self._job_changed(status)
                elif pid == self._watcher:
                    self._watcher_changed(status)
                else:
                    self._signals.child_changed(pid, status)

    def _job_changed(self, status: int) -> None:
        self._signals.job_stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else 0
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self._status = os.waitstatus_to_exitcode(status)
            self._signals.end_witnesses()
            with contextlib.suppress(OSError):
                self._line.send(JOB_FAILED if self._status else JOB_SUCCEEDED)

    def _watcher_changed(self, status: int) -> None:
        self._watcher_stopped_for = 0 if os.WIFSTOPPED(status) else None
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self._watcher = 0
            self._read_stop_state()
            if self._stop is StopState.ORDERED and self._status is None:  # the order can no longer be cancelled
                self._stop = StopState.NONE
            if code := os.waitstatus_to_exitcode(status):
                ending = f"died ({signal.strsignal(-code)})" if code < 0 else f"failed with status {code}"
                self._warn(f"the watcher {ending}, so this job is no longer watched. The job is not affected.")

    def _tick(self) -> None:
        self._read_stop_state()
        if self._watcher_stopped_for is not None:
            self._watcher_stopped_for += 1
            if self._watcher_stopped_for == _WATCHER_STOPPED_TICKS:
                os.kill(self._watcher, signal.SIGCONT)
                self._warn("something suspended the watcher, so ccld has resumed it. The job is not affected.")
        if self._status is None:
            self._signals.start_witnesses()
        else:
            self._ticks_left -= 1

    def _read_stop_state(self) -> None:
        with contextlib.suppress(OSError):
            while state := self._line.recv(1):
                self._stop = StopState(state)

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            _log.warning("%s", message)
