"""Collects one log file's facts, and cuts them into pieces wherever the job may have been restarted."""

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

from .attempts import Attempt, LastFailure, Span
from .clock import later_by
from .kernel import KernelLog

_CUT_AFTER_S = 5


class Traceback(NamedTuple):
    frames: deque[str]
    chained: bool = False  # raised while another exception was being handled


class Timeline:
    """All that is known so far from one log file. Patterns record their facts here."""

    def __init__(self, file: str, marks: dict[Hashable, Hashable], kernel: KernelLog) -> None:
        self.file, self._marks, self.kernel = file, marks, kernel
        self.piece = Attempt(marks)  # the facts since the last cut
        self.last = LastFailure()
        self.cancelled = False  # Slurm has signalled every process, so one that ends from now on is not at fault
        self.tracebacks: dict[int, Traceback] = {}  # unfinished ones by rank, because ranks' lines are interleaved
        self.torchrun_reports = self.largest_communicator = 0

    def cut(self) -> None:
        self.last.add(self.piece)
        self.piece = Attempt(self._marks)

    def launch(self) -> None:
        """Record that ranks are starting. After a failure this may be a restart, so keep later facts apart."""
        if self.piece.failed:
            self.cut()
        self.piece.started, self.cancelled = True, False

    def mark(self, key: Hashable, value: Hashable) -> None:
        """Record a value that only a restart changes, such as a rank's pid. If it changed, keep later facts apart."""
        if self.piece.marks.get(key, value) != value:
            self.cut()
        self.piece.mark(key, value)

    def fail(self, at: float | None = None, waited_s: float = 0, *, death: bool = False) -> None:
        """Record a sign of failure. Call this before `note`, because a much later failure may follow a restart."""
        if at is not None:
            span = Span(at - waited_s, at)
            # A launcher's report of a death belongs with the tracebacks before it, which have no time.
            if self.piece.span and not death and later_by(span.start, self.piece.span.end) > _CUT_AFTER_S:
                self.cut()
            self.piece.add_failure(span, at, death)
        self.piece.failed = True

    def note(self, fact: tuple[Any, ...], key: Hashable = None) -> None:
        """Store a fact, in place of any earlier one with the same type and key. The default key is its first field."""
        self.piece.put(fact[0] if key is None else key, fact)
