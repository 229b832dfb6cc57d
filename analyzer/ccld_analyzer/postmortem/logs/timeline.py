"""Collects one log file's facts in the order in which they are read, and cuts them wherever an attempt may end."""

from collections.abc import Hashable
from typing import Any

from .attempts import Attempt, LastFailure, Span
from .clock import later_by
from .kernel import KernelLog

_CUT_AFTER_S = 5


class Timeline:
    def __init__(self, file: str, marks: dict[Hashable, Hashable], kernel: KernelLog) -> None:
        self.file, self._marks, self.kernel = file, marks, kernel
        self.piece = Attempt(marks)  # the facts since the last cut
        self.last = LastFailure()
        self.cancelled = False  # Slurm has signalled every process, so one that ends from now on is not at fault
        self.torchrun_reports = self.largest_communicator = 0

    def cut(self) -> None:
        self.last.add(self.piece)
        self.piece = Attempt(self._marks)

    def launch(self) -> None:
        """Record that ranks are starting. After a failure, that begins a new piece."""
        if self.piece.failed:
            self.cut()
        self.piece.started, self.cancelled = True, False

    def mark(self, key: Hashable, value: Hashable) -> None:
        """Record a value that cannot change within an attempt. If it has changed, begin a new piece."""
        if self.piece.marks.get(key, value) != value:
            self.cut()
        self.piece.mark(key, value)

    def fail(self, at: float | None = None, waited_s: float = 0, *, death: bool = False) -> None:
        """Record a sign of failure. This may begin a new piece, so call it before noting the line's facts."""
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
