"""Forwards signals, so that the job gets the same ones as without ccld. Also suspends the parent along with the job."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence

from . import process, signals
from .relay import WINDOW_S, Relay
from .signals import Signal
from .witness import Witness


class Forwarder:
    """Forwards the parent's signals to the job, unless a witness process shows that the job received them too.

    The job starts in the parent's process group, with one witness. If the job then creates its own group, as `timeout`
    does, a second witness starts outside both groups. The second shows what the job received, and the first shows what
    was sent to the whole original group.
    """

    def __init__(self, job: int, command: Sequence[str]) -> None:
        self._job, self._command = job, command
        self._source, self._relay = signals.open_all(), Relay()
        self._inside: Witness | None = None
        self._outside: Witness | None = None
        self._sent_to_group_at: dict[int, float] = {}  # by signal number
        self._job_has_left = False
        self.job_stopped_by = 0  # the signal that suspended the job, until the parent is suspended too
        self.start_witnesses()

    @property
    def descriptors(self) -> list[int]:
        """Return the file descriptors that become readable when a signal arrives."""
        return [self._source, *(witness.line.fileno() for witness in self._witnesses)]

    @property
    def next_due(self) -> float | None:
        return self._relay.next_due

    @property
    def _witnesses(self) -> list[Witness]:
        return [witness for witness in (self._inside, self._outside) if witness]

    def start_witnesses(self) -> None:
        """Start any witness that is missing. If that fails, the next call tries again."""
        with contextlib.suppress(OSError):
            self._inside = self._inside or Witness(self._job, self._command, self._source)
            if self._check_group() and not self._outside:
                self._outside = Witness(self._job, self._command, self._source)
                os.setpgid(self._outside.pid, 0)

    def child_changed(self, pid: int, status: int) -> None:
        for witness in (one for one in self._witnesses if one.pid == pid):
            if os.WIFSTOPPED(status):
                os.kill(pid, signal.SIGCONT)
            elif not os.WIFCONTINUED(status):
                witness.line.close()
                self._inside, self._outside = (None if one is witness else one for one in (self._inside, self._outside))
                self.start_witnesses()

    def pass_on(self) -> None:
        """Read new signals from the witnesses and the parent, and send the job those that it has not received."""
        # Ask the witnesses first, so that the parent's copy of every signal that they report is read too.
        inside, outside = (self._meant_for_job(one.ask() if one else []) for one in (self._inside, self._outside))
        received, now = self.read(), time.monotonic()
        self._sent_to_group_at.update((one.number, now) for one in inside)
        for one in self._relay.due(received, outside if self._check_group() else inside, now):
            self._send(one, now)
        if self.job_stopped_by and not self._relay.next_due and self._inside:  # a delayed signal may be SIGCONT
            number, self.job_stopped_by = self.job_stopped_by, 0
            self._inside.stop_parent(number)  # this is how a shell learns that its job is suspended

    def read(self) -> list[Signal]:
        """Return the parent's new signals."""
        return self._meant_for_job(signals.unpack(signals.read_records(self._source)))

    def end_witnesses(self) -> None:
        for witness in self._witnesses:
            os.kill(witness.pid, signal.SIGKILL)
            os.waitpid(witness.pid, 0)
            witness.line.close()
        self._inside = self._outside = None
        self._relay, self.job_stopped_by = Relay(), 0

    def _meant_for_job(self, all_signals: list[Signal]) -> list[Signal]:
        ours = os.getpid(), self._job, *(witness.pid for witness in self._witnesses)
        others = (one for one in all_signals if one.sender not in ours)
        return [one for one in others if not (one.number == signal.SIGCHLD and one.code > 0)]

    def _check_group(self) -> bool:
        """Return whether the job has left the parent's process group. The first time, hand it the terminal."""
        if not self._job_has_left and os.getpgid(self._job) != os.getpgrp():
            self._job_has_left = True
            if process.hand_over_terminal(self._job):  # reading the terminal may have suspended the job
                os.killpg(os.getpgid(self._job), signal.SIGCONT)
                self.job_stopped_by = 0
        return self._job_has_left

    def _send(self, one: Signal, now: float) -> None:
        to_group = self._job_has_left and now - self._sent_to_group_at.pop(one.number, 0) < 2 * WINDOW_S
        # Without ccld, the job would have left this group, unless it led the group as the parent does now.
        if to_group and os.getpgrp() != os.getpid():
            return
        if one.number == signal.SIGCONT:
            self.job_stopped_by = 0
            if to_group:  # as from a shell's `fg`
                process.hand_over_terminal(self._job)
        one.send_to(-os.getpgid(self._job) if to_group else self._job)
