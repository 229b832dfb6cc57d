"""Gives the job the signals that it would have had without ccld, and stops the parent when the job stops."""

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
    """The job starts in the parent's process group, beside a witness.

    A job may then make a group of its own, as `timeout` does. A second witness, in no group of the parent's, then shows
    what the job has had, and the first shows what was meant for its whole group.
    """

    def __init__(self, job: int, command: Sequence[str]) -> None:
        self._job, self._command = job, command
        self._source, self._relay = signals.open_all(), Relay()
        self._inside: Witness | None = None
        self._outside: Witness | None = None
        self._sent_to_group_at: dict[int, float] = {}  # by signal
        self._job_has_left = False
        self.job_stopped_by = 0  # a signal, until the parent has stopped too
        self.start_witnesses()

    @property
    def descriptors(self) -> list[int]:
        """Return those that are readable when there is a signal to look at."""
        return [self._source, *(witness.line.fileno() for witness in self._witnesses)]

    @property
    def next_due(self) -> float | None:
        return self._relay.next_due

    @property
    def _witnesses(self) -> list[Witness]:
        return [witness for witness in (self._inside, self._outside) if witness]

    def start_witnesses(self) -> None:
        """Start any that is missing. If that fails, the next call tries again."""
        with contextlib.suppress(OSError):
            self._inside = self._inside or Witness(self._job, self._command, self._source)
            if self._look_at_group() and not self._outside:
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
        # In this order, so that the parent's copy of every signal that a witness reports is read as well.
        inside, outside = (self._meant_for_job(one.ask() if one else []) for one in (self._inside, self._outside))
        received, now = self.read(), time.monotonic()
        self._sent_to_group_at.update((one.number, now) for one in inside)
        for one in self._relay.due(received, outside if self._look_at_group() else inside, now):
            self._send(one, now)
        if self.job_stopped_by and not self._relay.next_due and self._inside:  # one that is held may be SIGCONT
            number, self.job_stopped_by = self.job_stopped_by, 0
            self._inside.stop_parent(number)  # which is how a shell learns that its job has stopped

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

    def _look_at_group(self) -> bool:
        """Return whether the job has left the parent's process group."""
        if not self._job_has_left and os.getpgid(self._job) != os.getpgrp():
            self._job_has_left = True
            if process.hand_over_terminal(self._job):  # it may have been stopped for reading there
                os.killpg(os.getpgid(self._job), signal.SIGCONT)
                self.job_stopped_by = 0
        return self._job_has_left

    def _send(self, one: Signal, now: float) -> None:
        to_group = self._job_has_left and now - self._sent_to_group_at.pop(one.number, 0) < 2 * WINDOW_S
        # Without ccld, the job would be the leader of the parent's group if the parent is, and else have left it.
        if to_group and os.getpgrp() != os.getpid():
            return
        if one.number == signal.SIGCONT:
            self.job_stopped_by = 0
            if to_group:  # as from a shell's `fg`
                process.hand_over_terminal(self._job)
        one.send_to(-os.getpgid(self._job) if to_group else self._job)
