"""Keeps the facts of the last attempt that failed, from logs that hold several, or several jobs.

No line marks a restart for sure: nodes' logs may be interleaved or joined end to end, and their clocks differ. So a log
is cut wherever an attempt might end, and the pieces are joined again unless they cannot be of one attempt.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

from ._prefixes import later_by

# Bounds memory. It is some 6 facts for each of 65,536 ranks.
MOST_FACTS = 400_000
_CUT_AFTER_S = 5
# A victim may enqueue its last operation a long step after the fault.
_APART_S = 300
# A rank may take this long to die of a timeout: 8 minutes for an abort that hangs, and then a core dump.
_DYING_S = 1800

_Fact = TypeVar("_Fact")


class Span(NamedTuple):
    start: float
    end: float

    def overlaps(self, other: "Span | None") -> bool:
        return other is not None and max(later_by(other.start, self.end), later_by(self.start, other.end)) < 0

    def distance(self, at: float) -> float:
        return max(later_by(self.start, at), later_by(at, self.end), 0)

    def joined(self, other: "Span | None") -> "Span":
        if other is None:
            return self
        return Span(
            self.start + min(0, later_by(other.start, self.start)), self.end + max(0, later_by(other.end, self.end))
        )


class Attempt:
    """Or a piece of one."""

    def __init__(self, marks: dict[Hashable, Hashable] | None = None) -> None:
        self._facts: dict[type, dict[Hashable, Any]] = defaultdict(dict)
        # What has one value in an attempt, such as a rank's pid.
        self.marks = dict(marks or {})
        self.numbers: set[int] = set()  # of the operations that timed out
        self.span: Span | None = None  # from the start of the first wait to the last sign of failure
        self.failed_at: float | None = None  # the first sign of failure
        self.only_deaths = True  # gave the span
        self.failed = False
        self.started = False  # the piece holds a launch
        self.restarts = 0
        self.size = 0
        self.full = False

    def all(self, kind: type[_Fact]) -> list[_Fact]:
        return list(self._facts[kind].values())

    def has(self, kind: type) -> bool:
        return bool(self._facts[kind])

    def get(self, kind: type[_Fact], key: Hashable) -> _Fact | None:
        return self._facts[kind].get(key)

    def put(self, key: Hashable, fact: object) -> None:
        facts = self._facts[type(fact)]
        new = key not in facts
        self.full |= new and self.size >= MOST_FACTS
        if not (new and self.full):
            facts[key] = fact
            self.size += new

    def mark(self, key: Hashable, value: Hashable) -> None:
        if len(self.marks) < MOST_FACTS:
            self.marks[key] = value

    def date(self, failed_at: float | None) -> None:
        if failed_at is not None and (self.failed_at is None or later_by(self.failed_at, failed_at) > 0):
            self.failed_at = failed_at

    def absorb(self, piece: "Attempt") -> None:
        for facts in piece._facts.values():
            for key, fact in facts.items():
                self.put(key, fact)
        for key, value in piece.marks.items():
            self.mark(key, value)
        if len(self.numbers) < MOST_FACTS:
            self.numbers |= piece.numbers
        self.span = piece.span.joined(self.span) if piece.span else self.span
        self.date(piece.failed_at)
        self.only_deaths &= piece.only_deaths
        self.failed |= piece.failed
        self.started |= piece.started
        self.full |= piece.full
        self.restarts = max(self.restarts, piece.restarts)

    def is_apart_from(self, piece: "Attempt") -> bool:
        differing = {key for key, value in piece.marks.items() if self.marks.get(key, value) != value}
        # Each node counts its restarts for itself.
        if differing - {"attempt"} or (differing and not (self.span and self.span.overlaps(piece.span))):
            return True
        if not (self.span and piece.span) or not self.numbers.isdisjoint(piece.numbers):
            return False
        return self._begins_after(piece.span) or piece._begins_after(self.span)

    def _begins_after(self, span: Span) -> bool:
        leeway_s = _DYING_S if self.only_deaths and not self.started else _APART_S
        return self.span is not None and later_by(self.span.start, span.end) > leeway_s

    def is_before(self, other: "Attempt") -> bool:
        if self.span and other.span:
            return later_by(other.span.end, self.span.end) > 0
        numbers = ((self.marks.get(key), other.marks.get(key)) for key in ("job", "attempt"))
        return next((one < two for one, two in numbers if type(one) is int and type(two) is int and one != two), False)


class Latest:
    """Of the pieces that it is given, in the order in which they were written unless they tell their own."""

    def __init__(self) -> None:
        self.attempt = Attempt()
        self.earlier = 0  # failures that were left out; a count of attempts only if they came in order
        self.restarted = False

    def add(self, piece: Attempt) -> None:
        kept = self.attempt
        if not kept.is_apart_from(piece):
            kept.absorb(piece)
        elif kept.failed and not piece.failed:
            self.restarted |= not piece.is_before(kept)
        else:
            self.earlier += kept.failed
            if not (kept.failed and piece.is_before(kept)):
                self.attempt, self.restarted = piece, False


class Timeline:
    """One file's facts, as they are read."""

    def __init__(self, marks: dict[Hashable, Hashable]) -> None:
        self._marks = marks
        self.piece = Attempt(marks)
        self.latest = Latest()
        self.cancelled = False  # Slurm has signalled every process, so whatever ends from here on is not at fault

    def cut(self) -> None:
        self.latest.add(self.piece)
        self.piece = Attempt(self._marks)

    def launch(self) -> None:
        """A line that is printed as ranks start."""
        if self.piece.failed:
            self.cut()
        self.piece.started, self.cancelled = True, False

    def mark(self, key: Hashable, value: Hashable) -> None:
        if self.piece.marks.get(key, value) != value:
            self.cut()
        self.piece.mark(key, value)

    def fail(self, at: float | None = None, waited_s: float = 0, *, death: bool = False) -> None:
        """Call it before the line's facts are noted."""
        if at is not None:
            span = Span(at - waited_s, at)
            # A launcher's report belongs with the untimed tracebacks before it.
            if self.piece.span and not death and later_by(span.start, self.piece.span.end) > _CUT_AFTER_S:
                self.cut()
            self.piece.span = span.joined(self.piece.span)
            self.piece.date(at)
            self.piece.only_deaths &= death
        self.piece.failed = True

    def note(self, key: Hashable, fact: object) -> None:
        self.piece.put(key, fact)
