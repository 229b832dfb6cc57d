"""The user's command as a child process: its signals, its exit status, and stopping it."""

import contextlib
import os
import signal
import threading
from collections.abc import Mapping, Sequence

import psutil

from ._errors import BadInput

STOPPED_STATUS = 124
# Time to write a checkpoint or a Flight Recorder dump. A rank that is stuck in a collective may ignore SIGTERM.
_GRACE_S = 10.0
_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80


class Command:
    """Must be made before any other thread, which then inherits the blocked signals and leaves them to `wait`."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it was left ignored, the exit status would be thrown away
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON | {signal.SIGCHLD})
        try:
            self._pid = os.posix_spawnp(
                arguments[0], list(arguments), environment, setsigmask=mask, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
            )
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise BadInput(f"cannot run {arguments[0]!r}: {reason}. Check the command after `--`.") from error
        self._process = psutil.Process(self._pid)
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()

    def wait(self) -> int:
        while not self._stopping.is_set():
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
            received = signal.sigtimedwait(_PASSED_ON | {signal.SIGCHLD}, 0.2)
            if received is not None and received.si_signo in _PASSED_ON and not self._has_had(received):
                os.kill(self._pid, received.si_signo)
        self._end_every_process()
        return STOPPED_STATUS

    def _has_had(self, received: signal.struct_siginfo) -> bool:
        """A terminal's keys signal the whole process group, and a second SIGINT makes launchers skip their clean-up."""
        from_keys = received.si_code == _SI_KERNEL and received.si_signo != signal.SIGHUP
        return from_keys and os.getpgid(self._pid) == os.getpgrp()

    def _end_every_process(self) -> None:
        processes = [self._process]
        with contextlib.suppress(psutil.Error):
            processes += self._process.children(recursive=True)
        for signals, patience_s in (((signal.SIGTERM, signal.SIGCONT), _GRACE_S), ((signal.SIGKILL,), 1.0)):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    for number in signals:
                        process.send_signal(number)
            _, processes = psutil.wait_procs(processes, patience_s)
