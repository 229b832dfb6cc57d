"""Plans the next steps in other processes while this one trains. Any failure of theirs only costs time.

A thread would take the GIL from the training loop, a fork is unsafe beside CUDA and NCCL, and multiprocessing's spawn
runs the user's script again. So each is a new interpreter, which imports numpy and the planner, and no torch.
"""

import contextlib
import io
import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from .._planning.plan import Plan
from .assignment import Assignment

Planning = Callable[[], Plan]  # it is pickled

_log = logging.getLogger("ccld_dcp")
STEPS_AHEAD = 3  # each in a process of its own, so a plan may take longer than a step
# With many ranks, the processes start at once. With a few, they start when a plan has taken this share of its step.
_MANY_RANKS, _FEW_RANKS, _MIN_SHARE = 128, 8, 0.003
# A process is taken to be stuck after this long, plus this many times what a plan took in this process.
_PATIENCE_S, _PATIENCE_PLANS = 10, 10
_PARENT_CHECK_S = 1.0
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
# The empty package stands in for ccld_dcp, whose __init__ imports torch.
_PROGRAM = f"""
import sys
_, numbers, folder, *sys.path = sys.argv
sys.modules["ccld_dcp"] = package = type(sys)("ccld_dcp")
package.__path__ = [folder]
from {__name__} import serve
serve(*map(int, numbers.split()))
"""


class PlanningAhead(contextlib.AbstractContextManager["PlanningAhead"]):
    """Gives one rank its assignments, step after step. They are the same wherever they were planned."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._wanted = rank, world_size >= _MANY_RANKS
        self._idle: list[_Process] = []
        self._failed, self._patience_s = False, float(_PATIENCE_S)
        self._busy: deque[tuple[object, _Process]] = deque()  # each with the key of the step that it plans

    def assign(self, steps: Sequence[tuple[object, Callable[[], Planning]]]) -> Assignment:
        """Return the first step's assignment, and have the others planned meanwhile. Each comes with a key."""
        (key, planning), *coming = steps
        assigned = self._receive(key)
        self._send(coming)
        if assigned:
            return assigned
        started = time.thread_time()
        assigned = Assignment.of(plan := planning()(), self._rank)
        seconds = time.thread_time() - started
        self._patience_s = max(self._patience_s, _PATIENCE_S + _PATIENCE_PLANS * seconds)
        self._wanted |= plan.world_size >= _FEW_RANKS and seconds > _MIN_SHARE * plan.seconds
        self._send(coming)
        return assigned

    def _receive(self, key: object) -> Assignment | None:
        """Return the plan for `key`, if a process made it. Drop earlier ones, which a new profile has outdated."""
        try:
            while self._busy:
                assigned = self._busy[0][1].receive(self._patience_s)
                planned, process = self._busy.popleft()
                self._idle.append(process)
                if planned == key:
                    return assigned
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self._give_up(error)
        return None

    def _send(self, coming: Sequence[tuple[object, Callable[[], Planning]]]) -> None:
        try:
            for key, planning in coming if self._wanted and not self._failed else ():
                if len(self._busy) < STEPS_AHEAD and all(key != planned for planned, _ in self._busy):
                    process = self._idle.pop() if self._idle else _Process()
                    self._busy.append((key, process))
                    process.send((planning(), self._rank))
        except OSError as error:
            self._give_up(error)

    def __exit__(self, *_: object) -> None:
        for process in (*self._idle, *(process for _, process in self._busy)):
            process.close()
        self._idle.clear()
        self._busy.clear()

    def _give_up(self, error: Exception) -> None:
        _log.warning("A planning process failed (%r). Each step of this epoch now waits for its plan.", error)
        self._failed = True
        self.__exit__()


class _Process:
    """The two sides pass each step through a nameless file, and say so in one byte on a socket. So no write blocks."""

    def __init__(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise FileNotFoundError("This program has no Python interpreter to start.")
        self._channel, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as opened:
            opened.enter_context(self._channel)
            self._mailbox = opened.enter_context(tempfile.TemporaryFile(buffering=0))
            files = theirs.fileno(), self._mailbox.fileno()
            arguments = " ".join(map(str, [os.getpid(), *files])), Path(__file__).parents[1], *sys.path
            child = subprocess.Popen(
                [sys.executable, "-S", "-c", _PROGRAM, *map(str, arguments)],  # -S, so that no start-up hook runs
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=files,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            self.close = weakref.finalize(self, _end, child, os.getpid(), opened.pop_all())

    def send(self, request: tuple[Planning, int]) -> None:
        _post(self._mailbox, self._channel, request)

    def receive(self, patience_s: float) -> Assignment | None:
        self._channel.settimeout(patience_s)
        assigned: Assignment | None = _collect(self._mailbox, self._channel)
        return assigned


def _end(child: "subprocess.Popen[bytes]", owner: int, opened: contextlib.ExitStack) -> None:
    with opened:
        if os.getpid() == owner:  # and not a DataLoader worker that was forked from it
            child.kill()
            child.wait()


def serve(parent: int, channel_fd: int, mailbox_fd: int) -> None:
    """Plan what the parent asks for, until it ends. This runs in the planning process."""
    channel, mailbox = socket.socket(fileno=channel_fd), io.FileIO(mailbox_fd, "r+")
    channel.settimeout(_PARENT_CHECK_S)
    while os.getppid() == parent:  # a fork of the parent may keep the socket open after its death
        try:
            planning, rank = _collect(mailbox, channel)
        except TimeoutError:
            continue
        try:
            assigned = Assignment.of(planning(), rank).packed()
        except ValueError:  # the parent plans this step itself, and so raises the error at the right step
            assigned = None
        _post(mailbox, channel, assigned)


def _post(mailbox: IO[bytes], channel: socket.socket, message: object) -> None:
    mailbox.seek(0)
    mailbox.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    mailbox.truncate()
    channel.send(b".", _NO_SIGPIPE)


def _collect(mailbox: IO[bytes], channel: socket.socket) -> Any:
    if not channel.recv(1):
        raise EOFError("The other process has ended.")
    mailbox.seek(0)
    return pickle.loads(mailbox.read())
