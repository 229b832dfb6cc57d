"""The job's parent. It passes signals on, stops when the job stops, and outlasts whatever befalls the watcher."""

import contextlib
import logging
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence

from . import process, signals
from .relay import Relay
from .watcher import JOB_FAILED, JOB_SUCCEEDED, StopState
from .witness import Witness

_log = logging.getLogger("ccld")

STOPPED_STATUS = 124
# Patience is counted in ticks, so that time in which this process was itself suspended does not count.
_TICK_S = 0.5
# Somebody who resumes a whole job process by process gets to the watcher sooner than this.
_WATCHER_STOPPED_TICKS = 4
# The most that the last read of the rings, the last report and the rest of a stop may add to the job's own time.
_WIND_UP_TICKS = 80
# The same, once the parent has been told to end. The signal may be the one that ended the job.
_HURRIED_TICKS = 8
_ENDING = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM


class Parent:
    def __init__(self, job: int, command: Sequence[str]) -> None:
        self.job, self._command = job, command
        self._source, self._relay = signals.open_all(), Relay()
        self._witness: Witness | None = None
        self._witness_in_group = True
        self._start_witness()
        self._watcher = 0
        self._watcher_stopped_for: int | None = None
        self._line, self._watchers_line = socket.socketpair()
        self._line.setblocking(False)
        self._status: int | None = None
        self._job_stopped_by, self._stop = 0, StopState.NONE
        self._ticks_left = _WIND_UP_TICKS
        self._warned = False

    def start_watcher(self, work: Callable[[socket.socket], None]) -> None:
        def watch() -> None:
            # The witness and the watcher each learn of the parent's death when its end of their line closes.
            for line in (self._line, *([self._witness.line] if self._witness else [])):
                line.close()
            os.close(self._source)
            work(self._watchers_line)

        with self._watchers_line:
            try:
                self._watcher = process.fork("ccld-watcher", "ccld-watcher", watch)
            except OSError as error:
                self._warn(f"cannot start the watcher ({error.strerror}), so this job runs unwatched.")

    def wait(self) -> int:
        """Return the job's exit status, or minus the signal that killed it."""
        tick_at = time.monotonic() + _TICK_S
        while self._status is None or (self._watcher and self._ticks_left > 0):
            wake_at = min(tick_at, self._relay.next_due or tick_at)
            lines = [self._source, *([self._witness.line.fileno()] if self._witness else [])]
            ready, _, _ = select.select(lines, [], [], max(wake_at - time.monotonic(), 0))
            self._reap()
            if ready or self._relay.next_due or self._job_stopped_by:
                self._pass_signals_on()
            if self._job_stopped_by and not self._relay.next_due:  # a signal that is still held may be SIGCONT
                self._stop_with_job()
            if time.monotonic() >= tick_at:
                tick_at = time.monotonic() + _TICK_S
                self._tick()
        if self._watcher:
            os.kill(self._watcher, signal.SIGKILL)
            self._warn("the watcher did not finish in time, so its last verdicts and report may be missing.")
        if self._witness:
            os.kill(self._witness.pid, signal.SIGKILL)
            os.waitpid(self._witness.pid, 0)
        self._hear_watcher()
        # A job that fails while its stop is ordered was stopped by another node's `ccld run`.
        stopped = self._stop is StopState.STOPPING or (self._stop is StopState.ORDERED and self._status)
        return STOPPED_STATUS if stopped else self._status

    def _pass_signals_on(self) -> None:
        # In this order, so that the parent's copy of every signal that the witness reports is read as well.
        witnessed = self._witness.ask() if self._witness else []
        received = [one for one in signals.unpack(signals.read_records(self._source)) if self._is_for_job(one)]
        if self._status is not None:
            if any(one.number in _ENDING for one in received):
                self._ticks_left = min(self._ticks_left, _HURRIED_TICKS)
            return
        witnessed = [one for one in witnessed if self._is_for_job(one) and not self._witness_is_misplaced()]
        for one in self._relay.due(received, witnessed, time.monotonic()):
            one.send_to(self.job)
            if one.number == signal.SIGCONT:
                self._job_stopped_by = 0

    def _is_for_job(self, one: signals.Signal) -> bool:
        about_a_child = one.number == signal.SIGCHLD and one.code > 0
        ours = os.getpid(), self.job, self._witness.pid if self._witness else self.job
        return not about_a_child and one.sender not in ours

    def _witness_is_misplaced(self) -> bool:
        """Return whether the job has left our process group, as `timeout` and `setsid` do, and the witness has not."""
        return self._witness_in_group and os.getpgid(self.job) != os.getpgrp()

    def _reap(self) -> None:
        """As a container's first process, this one also adopts the job's orphans."""
        with contextlib.suppress(ChildProcessError):
            while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = change
                if pid == self.job:
                    self._job_changed(status)
                elif pid == self._watcher:
                    self._watcher_changed(status)
                elif self._witness and pid == self._witness.pid:
                    self._witness_changed(pid, status)

    def _job_changed(self, status: int) -> None:
        self._job_stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else 0
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self._status, self._relay = os.waitstatus_to_exitcode(status), Relay()
            with contextlib.suppress(OSError):
                self._line.send(JOB_FAILED if self._status else JOB_SUCCEEDED)

    def _stop_with_job(self) -> None:
        """Stop too, since that is how a shell learns that its job has stopped."""
        number, self._job_stopped_by = self._job_stopped_by, 0
        if number in (signal.SIGTTIN, signal.SIGTTOU) and process.hand_over_terminal(self.job):
            return
        if self._witness:
            self._witness.stop_parent(number)

    def _start_witness(self) -> None:
        with contextlib.suppress(OSError):  # the next tick tries again
            self._witness, self._witness_in_group = Witness(self.job, self._command, self._source), True

    def _witness_changed(self, pid: int, status: int) -> None:
        if os.WIFSTOPPED(status):
            os.kill(pid, signal.SIGCONT)
        elif self._witness and not os.WIFCONTINUED(status):
            self._witness.line.close()
            self._witness = None
            self._start_witness()

    def _watcher_changed(self, status: int) -> None:
        self._watcher_stopped_for = 0 if os.WIFSTOPPED(status) else None
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self._watcher = 0
            self._hear_watcher()
            if self._stop is StopState.ORDERED and self._status is None:  # nobody is left to withdraw it
                self._stop = StopState.NONE
            if code := os.waitstatus_to_exitcode(status):
                ending = f"died ({signal.strsignal(-code)})" if code < 0 else f"failed with status {code}"
                self._warn(f"the watcher {ending}, so this job is no longer watched. The job is not affected.")

    def _tick(self) -> None:
        self._hear_watcher()
        if self._watcher_stopped_for is not None:
            self._watcher_stopped_for += 1
            if self._watcher_stopped_for == _WATCHER_STOPPED_TICKS:
                os.kill(self._watcher, signal.SIGCONT)
                self._warn("something suspended the watcher, so ccld has resumed it. The job is not affected.")
        if self._status is not None:
            self._ticks_left -= 1
        elif self._witness is None:
            self._start_witness()
        elif self._witness_is_misplaced():
            with contextlib.suppress(OSError):
                os.setpgid(self._witness.pid, 0)
                self._witness_in_group = False
        elif not self._witness_in_group:
            process.hand_over_terminal(self.job)

    def _hear_watcher(self) -> None:
        with contextlib.suppress(OSError):
            while state := self._line.recv(1):
                self._stop = StopState(state)

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            _log.warning("%s", message)
