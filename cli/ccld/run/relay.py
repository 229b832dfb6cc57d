"""Decides which of the parent's signals to forward, so that each reaches the job once. It makes no system calls."""

import signal

from .signals import Signal

# systemd and Slurm signal each process in turn. The parent's and the witness's copies match if they are this close.
WINDOW_S = 0.25
STOPS = signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU


class Relay:
    """Delays each of the parent's signals briefly, and drops it if the witness receives the same signal meanwhile."""

    def __init__(self) -> None:
        self._held: list[tuple[float, Signal]] = []  # the parent's signals, each with the time to forward it
        self._witnessed: list[tuple[float, int]] = []

    @property
    def next_due(self) -> float | None:
        return self._held[0][0] if self._held else None

    def due(self, received: list[Signal], witnessed: list[Signal], now: float) -> list[Signal]:
        """Record the new signals of the parent and the witness, and return those that must be forwarded now."""
        for one in received:
            # As in the kernel, a stop cancels a pending SIGCONT, and SIGCONT cancels pending stops.
            cancelled = STOPS if one.number == signal.SIGCONT else [signal.SIGCONT] if one.number in STOPS else []
            self._held = [held for held in self._held if held[1].number not in cancelled]
            self._held.append((now + WINDOW_S, one))
        self._witnessed += ((now + WINDOW_S, one.number) for one in witnessed)
        unmatched = [(until, number) for until, number in self._witnessed if not self._drop(number)]
        self._witnessed = [(until, number) for until, number in unmatched if until > now]
        due = [one for at, one in self._held if at <= now]
        del self._held[: len(due)]
        return due

    def _drop(self, number: int) -> bool:
        """Drop the parent's copy of a signal that the job has already received. Return whether there was one."""
        same = [place for place, (_, one) in enumerate(self._held) if one.number == number]
        # `timeout` signals its child and then the group. The kernel merges the two, but not real-time signals.
        for place in reversed(same[-1:] if number >= signal.SIGRTMIN else same):
            del self._held[place]
        return bool(same)
