"""Parses the records of PyTorch's NCCL watchdog and its monitor. A record may be wrapped over several lines."""

import re
from itertools import takewhile

from ..evidence import MAX_RANKS, WORLD, Call
from . import facts
from .clock import time_in
from .pattern import Parser
from .prefixes import excepthook_rank, quoted
from .scan import Line
from .timeline import Timeline
from .tracebacks import MAX_FRAMES, is_secondary
from .watchdog_records import BODIES, EXAMPLES, FRAME, KEYWORDS, NEW_RECORD, PREFIX, STACK

_MAX_WRAPPED_LINES = 8
_UNKNOWN = 1 << 62  # a higher number is -1, printed without its sign


def _read(line: Line, timeline: Timeline) -> None:
    text = "".join(line.text.split())
    prefixes = list(PREFIX.finditer(text))
    if not (prefixes and _body(prefixes[-1])):
        wrapped = takewhile(lambda more: not NEW_RECORD.search(more), line.after(_MAX_WRAPPED_LINES))
        joined = text + "".join("".join(wrapped).split())
        prefixes = [prefix for prefix in PREFIX.finditer(joined) if prefix.start() < len(text)]
    records: list[tuple[re.Match[str], str, re.Match[str]]] = []
    for prefix in prefixes:
        if not (records and prefix.start() < records[-1][2].end()) and (body := _body(prefix)):
            records.append((prefix, *body))
    for record in records:
        _Record(timeline, line, *record, alone=len(records) == 1).note()
    if not records and (stack := STACK.search(line.text)) and (rank := int(stack[1])) < MAX_RANKS:
        frames: list[str] = []
        for text in line.after(MAX_FRAMES):
            if not ((frame := FRAME.search(text)) and int(frame[1]) == len(frames)):
                break
            frames.append(quoted(f"{frame[2]} ({frame[3]})"))
        timeline.note(facts.Stack(rank, tuple(frames)))


PARSER = Parser(KEYWORDS, _read, EXAMPLES)


def _body(prefix: re.Match[str]) -> tuple[str, re.Match[str]] | None:
    """Return the type and the match of the record that follows a prefix, if it is of a known type."""
    for kind, regex in BODIES.items():
        if body := regex.match(prefix.string, prefix.end()):
            return kind, body
    return None


class _Record:
    """One watchdog record, with the rank, group and time from its prefix."""

    def __init__(
        self, timeline: Timeline, line: Line, prefix: re.Match[str], kind: str, body: re.Match[str], *, alone: bool
    ) -> None:
        self.timeline, self.line, self.kind, self.body = timeline, line, kind, body
        self.local, self.dated = int(prefix["local"]), bool(prefix["time"])
        self.at = time_in("E" + prefix["time"]) if self.dated else None
        bare = not (prefix["guid"] or prefix["name"])
        self.group = facts.GroupTag(prefix["key"], quoted(prefix["name"] or ""), bare) if prefix["key"] else None
        self.rank = int(prefix["rank"]) if prefix["rank"] else excepthook_rank(line.text) if alone else None
        if kind == "options":
            self.rank = int(body["rank"])
        elif prefix["key"] == WORLD and (self.rank is None or not bare):
            self.rank = self.local

    def note(self) -> None:
        timeline, rank, group, origin = self.timeline, self.rank, self.group, self.line.origin
        if max(self.local, rank or 0) >= MAX_RANKS:
            return
        if self.kind == "work":
            self._note_failure()
        elif self.kind == "counts" and group:
            self._note_counts(group)
        elif self.kind != "options":
            self._note_error()
        elif group and rank is not None and self.local < (size := int(self.body["size"])) <= MAX_RANKS:
            timeline.launch()
            timeline.note(facts.Membership(rank, self.local, group, size), (rank, group.key))
        if self.dated:
            timeline.piece.mark("dated", True)
        if rank is not None:
            if origin.pid:
                timeline.mark(("worker", rank), origin.label)
            timeline.note(facts.RankOrigin(rank, origin))
            if self.kind in ("work", "counts", "signal", "nccl"):
                timeline.note(facts.SawTimeout(rank))

    def _note_failure(self) -> None:
        timeline, body, rank, task = self.timeline, self.body, self.rank, self.line.origin.task
        number, waited_ms = int(body["number"] or 0), body["ms"] or (body["blocking"] and body["limit"])
        waited_s = int(waited_ms) / 1000 if waited_ms else None
        into, out = (int(size) if size and int(size) < _UNKNOWN else None for size in body.group("into", "out"))
        failure = facts.Failure(rank, self.local, self.group, number, Call(body["function"], into, out), waited_s, task)
        timeline.fail(self.at, waited_s or 0)
        if not (self.group or body["again"] or rank is None or self.at is None):
            timeline.mark(("timed out", rank, self.local, number, failure.call), self.at)
        timeline.piece.numbers.add(number)
        # Lines with no global rank may be from different processes, so each distinct one is kept.
        known = timeline.piece.get(facts.Failure, key := failure if rank is None else (rank, self.local, self.group))
        if known is None or number <= known.number:
            timeline.note(failure, key)

    def _note_counts(self, group: facts.GroupTag) -> None:
        timeline, body, rank = self.timeline, self.body, self.rank
        failed, completed = int(body["failed"]) if body["failed"] else None, _count(body["completed"])
        enqueued, started = _count(body["enqueued"]), _count(body["started"]) if body["started"] else None
        # The line's last number may have lost its end, or be joined to the start of another line.
        last = (failed or 0) - 1
        odd = completed > last or (completed < last and str(last).startswith(str(completed)))
        doubtful = failed and odd and not body["whole"]
        timeline.fail(self.at)
        if failed and rank is not None and not doubtful:
            timeline.mark(("completed", rank, group.key), completed)
        counts = facts.Counts(rank, self.local, group, failed, enqueued, started, None if doubtful else completed)
        known = timeline.piece.get(facts.Counts, key := (rank, self.local, group, failed is None))
        if known is None or (failed or 0) <= (known.failed or 0):
            timeline.note(counts, key)
        sender = rank if body["itself"] else int(body["sender"] or MAX_RANKS)
        if sender is not None and sender < MAX_RANKS:
            timeline.note(facts.Victim(sender))

    def _note_error(self) -> None:
        timeline, rank, kind = self.timeline, self.rank, self.kind
        timeline.fail(self.at, int(self.body["seconds"] or 0) if kind == "stuck" else 0)
        words = quoted(self.line.text.rpartition("with exception:" if kind == "cuda" else "] ")[2])
        if kind in ("stuck", "nccl") or (kind == "cuda" and rank is None):
            who = "A rank" if rank is None else f"Rank {rank}"
            timeline.note(facts.Symptom(kind, f"{who}'s watchdog says: {words}"))
        if rank is None:
            return
        if kind == "cuda" and not timeline.piece.get(facts.Raised, rank):
            timeline.note(facts.Raised(rank, "CUDA error", is_secondary(words, rank, timeline), words))
        elif kind == "nccl":
            timeline.note(facts.Victim(rank))
        elif kind == "stuck":
            timeline.note(facts.Remark(f"Rank {rank}'s watchdog was stuck, perhaps in a call into CUDA.", rank))
        elif kind == "gil":
            timeline.note(facts.Remark(f"A thread of rank {rank} was holding the GIL.", rank))


def _count(digits: str) -> int:
    return int(digits) if 0 < int(digits) < _UNKNOWN else 0
