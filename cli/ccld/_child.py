"""The user's command as a child process: its signals, its exit status, and stopping it."""

import contextlib
import errno
import os
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

import psutil

from ._errors import BadInput

STOPPED_STATUS = 124
# Time to write a checkpoint or a Flight Recorder dump. A rank that is stuck in a collective may ignore SIGTERM.
_GRACE_S = 10.0
_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}
_SI_KERNEL = 0x80


class Command:
    """Must be made before any other thread, which then inherits the blocked signals and leaves them to `wait`."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it was left ignored, the exit status would be thrown away
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON | {signal.SIGCHLD})
        try:
            self._pid = _spawn(arguments, environment, mask)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise BadInput(f"cannot run {arguments[0]!r}: {reason}. Check the command after `--`.") from error
        self._process = psutil.Process(self._pid)
        self._waiter = threading.get_ident()
        self._doomed = self._stopping = self._ended = self._interrupted = False

    @contextlib.contextmanager
    def stopping(self) -> Iterator[None]:
        """Stops it on the way out. If it fails meanwhile, another node was quicker to stop its part of the job."""
        self._doomed = True
        try:
            yield
        finally:
            self._stopping = True
            self._wake()

    def wait(self) -> int:
        threading.Thread(target=self._await_end, name="ccld-command", daemon=True).start()
        while not self._ended:
            if self._stopping:
                self._end_every_process()
                return STOPPED_STATUS
            # Not sigtimedwait: resumed after its deadline, CPython's returns a signal that nobody sent.
            received = signal.sigwaitinfo(_PASSED_ON | {signal.SIGCHLD})
            if received.si_signo in _PASSED_ON and not self._has_had(received):
                os.kill(self._pid, received.si_signo)
            elif received.si_signo == signal.SIGINT:
                self._interrupted = True
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        # On a busy machine the command can die of Ctrl-C before this thread has looked at its own.
        self._interrupted = code == -signal.SIGINT and (self._interrupted or signal.SIGINT in signal.sigpending())
        if code and self._doomed:
            return STOPPED_STATUS
        return code if code >= 0 else 128 - code

    def share_interruption(self) -> None:
        """Dies of Ctrl-C if the command did, or a shell would go on to the next job of its loop."""
        if self._interrupted:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
            signal.raise_signal(signal.SIGINT)

    def _await_end(self) -> None:
        # Left unreaped, so that its pid is nobody else's while signals are passed on.
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
        self._ended = True
        self._wake()

    def _wake(self) -> None:
        signal.pthread_kill(self._waiter, signal.SIGCHLD)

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


def _spawn(arguments: Sequence[str], environment: Mapping[str, str], mask: Iterable[int]) -> int:
    def spawn(*words: str) -> int:
        return os.posix_spawnp(
            words[0], words, environment, setsigmask=mask, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
        )

    try:
        return spawn(*arguments)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no #! line, which shells and env give to sh.
    return spawn("/bin/sh", shutil.which(arguments[0]) or arguments[0], *arguments[1:])
