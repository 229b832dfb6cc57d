"""The witness: an idle process that receives any signal sent to the job's whole group, or to each of its processes.

The kernel does not tell the parent whether a signal was for it alone. If the witness got it too, so did the job.
"""

import contextlib
import itertools
import os
import select
import signal
import socket
from collections.abc import Sequence

from . import process, signals
from .signals import Signal

_ANSWER_S = 2.0
_POLL_S = 0.1
# Messages from the parent. The witness answers _ASK with its new signals, and then a record of signal 0.
_ASK, _PARENT_STOPS, _PARENT_RUNS = b"?", b"s", b"r"
_END_OF_ANSWER = bytes(signals.RECORD_BYTES)


class Witness:
    """Forks a witness process, and lets the parent query it."""

    def __init__(self, job: int, command: Sequence[str], source: int) -> None:
        self.line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._unanswered = 0

        def serve() -> None:
            process.point_at_null(2)
            for first, end in _gaps(source, theirs.fileno()):
                os.closerange(first, end)
            _serve(job, source, theirs)

        # `pkill -f` must match the witness if it matches the job, and not if it matches only `ccld run`.
        with theirs:
            self.pid = process.fork("signal-witness", " ".join(["(witness)", *command]), serve)

    def ask(self) -> list[Signal]:
        """Return the signals that the witness has received since the last call."""
        seen: list[Signal] = []
        with contextlib.suppress(OSError):  # the witness has died, or does not answer
            self.line.settimeout(_ANSWER_S)
            self.line.send(_ASK)
            self._unanswered += 1
            while self._unanswered and (records := self.line.recv(signals.READ_BYTES)):
                self._unanswered -= records == _END_OF_ANSWER
                seen += (one for one in signals.unpack(records) if one.number)
        return seen

    def stop_parent(self, number: int) -> None:
        """Suspend the calling process with this signal. The witness resumes it when the job resumes or ends."""
        with contextlib.suppress(OSError):
            self.line.send(_PARENT_STOPS)
            process.take_signal(number)
            self.line.send(_PARENT_RUNS)


def _gaps(*kept: int) -> list[tuple[int, int]]:
    """Return the ranges of file descriptors, from 3 up, that cover everything except the descriptors in `kept`."""
    edges = [2, *sorted(kept), os.sysconf("SC_OPEN_MAX")]
    return [(low + 1, high) for low, high in itertools.pairwise(edges) if low + 1 < high]


def _serve(job: int, source: int, line: socket.socket) -> None:
    parent, parent_stopped = os.getppid(), False
    while True:
        ready, _, _ = select.select([line.fileno(), source], [], [], _POLL_S if parent_stopped else None)
        while records := signals.read_records(source):
            line.send(records)
        if line.fileno() in ready:
            if not (order := line.recv(1)):
                return
            if order == _ASK:
                line.send(_END_OF_ANSWER)
            else:
                parent_stopped = order == _PARENT_STOPS
        elif parent_stopped and not ready and not process.is_stopped(job):
            os.kill(parent, signal.SIGCONT)
