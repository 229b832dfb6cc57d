"""Starts the job exactly as a shell would, and forks ccld's own helper processes."""

import contextlib
import ctypes
import errno
import logging
import os
import resource
import shutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ..errors import BadInput

_log = logging.getLogger("ccld")

ALL_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
# Fields of /proc/PID/stat, numbered as in proc(5).
_STATE, _PARENT, _GROUP, _ARGUMENTS_START, _ARGUMENTS_END = 3, 4, 5, 48, 49


class Job:
    """The user's command, with the environment and the signal settings that this process was started with."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._ignores_children = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
        self.environment = dict(os.environ)
        # In the C locale, Python sets LC_CTYPE at start-up. /proc still has the original environment.
        with contextlib.suppress(OSError):
            entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
            self.environment.pop("LC_CTYPE", None)
            self.environment.update(entry.partition("=")[::2] for entry in entries if entry.startswith("LC_CTYPE="))

    def start(self, environment: Mapping[str, str]) -> int:
        """Start the job as a child, and return its pid. From here on, this process blocks every signal."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it stayed ignored, the exit status would be lost
        signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
        errors, to_parent = os.pipe()
        try:
            pid = os.fork()
        except OSError as error:
            _log.warning("cannot start a process (%s), so this job runs unwatched.", error.strerror)
            self.run_unwatched()
        if not pid:
            try:
                self._replace_this_process(environment)
            except BadInput as error:
                os.write(to_parent, os.fsencode(str(error)))
            finally:
                os._exit(BadInput.exit_code)
        os.close(to_parent)
        with open(errors, "rb") as pipe:
            if message := pipe.read():
                raise BadInput(os.fsdecode(message))
        _close_inherited_files()
        return pid

    def run_unwatched(self) -> NoReturn:
        """Replace this process with the job, with the probe off, so that ccld uses none of the job's resources."""
        self._replace_this_process({"CCLD_DETAIL": "off"})

    def _replace_this_process(self, variables: Mapping[str, str]) -> NoReturn:
        # At start-up, Python ignores SIGPIPE and SIGXFSZ, and catches SIGINT unless it was ignored. Undo that.
        caught = [signal.SIGINT] if signal.getsignal(signal.SIGINT) != signal.SIG_IGN else []
        for number in (signal.SIGPIPE, signal.SIGXFSZ, *caught):
            signal.signal(number, signal.SIG_DFL)
        if self._ignores_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        (program, *arguments), environment = self._command, {**self.environment, **variables}
        try:
            try:
                os.execvpe(program, [program, *arguments], environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
            # The program is a script with no #! line. Shells and env run those with sh.
            os.execve("/bin/sh", ["/bin/sh", shutil.which(program) or program, *arguments], environment)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise BadInput(f"cannot run {program!r}: {reason}. Check the command after `--`.") from error


def _close_inherited_files() -> None:
    """Close every file except standard error, so that a pipe's other end sees EOF when the job closes its copy."""
    os.closerange(3, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    point_at_null(0, 1, *([] if sys.stderr else [2]))


def point_at_null(*descriptors: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(null, descriptor)
    if null not in descriptors:
        os.close(null)


def fork(name: str, title: str, work: Callable[[], None]) -> int:
    """Run `work` in a child with this name and command line, and return its pid."""
    if pid := os.fork():
        return pid
    try:
        forbid_core_dump()
        rename(name, title)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def rename(name: str, title: str) -> None:
    """Set this process's name and command line, as `ps` shows them and `pkill` matches them."""
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)
        fields = _stat("self")
        start, end = int(fields[_ARGUMENTS_START]), int(fields[_ARGUMENTS_END])
        ctypes.memmove(start, os.fsencode(title)[: end - start - 1].ljust(end - start, b"\0"), end - start)


def is_stopped(pid: int) -> bool:
    try:
        return _stat(pid)[_STATE] == b"T"
    except (OSError, IndexError):
        return False


def hand_over_terminal(job: int) -> bool:
    """Give the terminal to a job that created its own process group, and return whether that was done.

    Without ccld, the job would already lead the foreground group. If it is part of a pipeline, the pipeline keeps the
    terminal.
    """
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == os.getpid() and not any(map(_is_in_pipeline, os.listdir("/proc"))):
            os.tcsetpgrp(terminal.fileno(), os.getpgid(job))
            return True
    return False


def _is_in_pipeline(name: str) -> bool:
    """Return whether an entry of /proc is another child of our shell, in our process group."""
    with contextlib.suppress(OSError, IndexError):
        if name.isdigit() and int(name) != os.getpid():
            fields = _stat(name)
            return (int(fields[_PARENT]), int(fields[_GROUP])) == (os.getppid(), os.getpgrp())
    return False


def _stat(pid: int | str) -> list[bytes]:
    return [b"", b"", b"", *Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()]


def forbid_core_dump() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def take_signal(number: int) -> None:
    """Raise a signal in this process and unblock it briefly, so that it has its usual effect."""
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, {number}))
