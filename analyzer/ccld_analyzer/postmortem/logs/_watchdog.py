"""Notes what ProcessGroupNCCL's watchdog and monitor say."""

import re

from .._evidence import MAX_RANKS, WORLD, Call
from ._attempts import Timeline
from ._facts import (
    Counts,
    Failure,
    GroupTag,
    Joining,
    Laggard,
    Membership,
    Raised,
    Remark,
    Sighting,
    Stack,
    Symptom,
    Victim,
    Witness,
)
from ._lines import Keyword, Line
from ._prefixes import quoted, time_in
from ._tracebacks import FRAMES_KEPT, excepthook_rank, is_consequence
from ._watchdog_patterns import BODIES, CONNECTING, DESYNC, FRAME, NEW_RECORD, RECORD, STACK

_WRAPPED_LINES = 8
_UNKNOWN = 1 << 62  # -1, printed without its sign


class Watchdog:
    keywords: tuple[Keyword, ...] = (
        re.compile(rb"NCCL(?:\.cpp:\d+\] |\(| communicator)"),
        re.compile(rb"\[(?:PG |Rank \d|rank\d+\]:\[E)"),
        b"finished collective #",
    )

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline

    def read(self, line: Line) -> None:
        text = "".join(line.text.split())
        records = list(RECORD.finditer(text))
        if not (records and _body(records[-1])):
            own, text = len(text), text + _continuation(line)
            records = [record for record in RECORD.finditer(text) if record.start() < own]
        found: list[tuple[re.Match[str], str, re.Match[str]]] = []
        for record in records:
            if not (found and record.start() < found[-1][2].end()) and (body := _body(record)):
                found.append((record, *body))
        for one in found:
            self._take(line, *one, alone=len(found) == 1)
        if not found:
            self._read_other(line)

    def _take(self, line: Line, record: re.Match[str], kind: str, body: re.Match[str], *, alone: bool) -> None:
        timeline, local, group = self._timeline, int(record["local"]), _tag(record)
        rank = int(record["rank"]) if record["rank"] else excepthook_rank(line.text) if alone else None
        if group and group.key == WORLD and (rank is None or not group.bare):
            rank = local
        if kind == "options":
            rank = int(body["rank"])
        if max(local, rank or 0) >= MAX_RANKS:
            return
        at = time_in("E" + record["time"]) if record["time"] else None
        if kind == "work":
            self._take_work(rank, local, group, body, at, line.origin.task)
        elif kind == "counts" and group:
            self._take_counts(rank, local, group, body, at)
        elif kind == "options":
            if group and rank is not None and local < (size := int(body["size"])) <= MAX_RANKS:
                timeline.launch()
                timeline.note((rank, group.key), Membership(rank, local, group, size))
        else:
            timeline.fail(at, int(body["seconds"] or 0) if kind == "stuck" else 0)
            self._take_trouble(rank, kind, line.text)
        if record["time"]:
            timeline.piece.mark("dated", True)
        if rank is not None:
            if line.origin.pid:
                timeline.mark(("worker", rank), line.origin.label)
            timeline.note(rank, Sighting(rank, line.origin))
            if kind in ("work", "counts", "signal", "nccl"):
                timeline.note(rank, Witness(rank))

    def _take_work(
        self,
        rank: int | None,
        local: int,
        group: GroupTag | None,
        body: re.Match[str],
        at: int | None,
        task: int | None,
    ) -> None:
        timeline, number = self._timeline, int(body["number"] or 0)
        waited = body["ms"] or (body["blocking"] and body["limit"])
        waited_s = int(waited) / 1000 if waited else None
        sizes = (int(size) if size and int(size) < _UNKNOWN else None for size in body.group("into", "out"))
        call = Call(body["function"], next(sizes), next(sizes))
        timeline.fail(at, waited_s or 0)
        if not (group or body["again"] or rank is None or at is None):
            timeline.mark(("timed out", rank, local, number, call), at)
        timeline.piece.numbers.add(number)
        key = rank, local, group, (number, call, task, waited_s) if rank is None else None
        known = timeline.piece.get(Failure, key)
        if known is None or number <= known.number:
            timeline.note(key, Failure(rank, local, group, number, call, waited_s, task))

    def _take_counts(self, rank: int | None, local: int, group: GroupTag, body: re.Match[str], at: int | None) -> None:
        timeline, failed = self._timeline, int(body["failed"]) if body["failed"] else None
        enqueued, started = _count(body["enqueued"]), _count(body["started"]) if body["started"] else None
        completed = _count(body["completed"])
        # The last number of the line may have lost its end, or have another line's start glued to it.
        last = (failed or 0) - 1
        odd = completed > last or (completed < last and str(last).startswith(str(completed)))
        doubtful = failed and odd and not body["whole"]
        timeline.fail(at)
        if failed and rank is not None and not doubtful:
            timeline.mark(("completed", rank, group.key), completed)
        counts = Counts(rank, local, group, failed, enqueued, started, None if doubtful else completed)
        known = timeline.piece.get(Counts, key := (rank, local, group, failed is None))
        if known is None or (failed or 0) <= (known.failed or 0):
            timeline.note(key, counts)
        teller = rank if body["itself"] else int(body["teller"] or MAX_RANKS)
        if teller is not None and teller < MAX_RANKS:
            timeline.note(teller, Victim(teller))

    def _take_trouble(self, rank: int | None, kind: str, text: str) -> None:
        timeline = self._timeline
        words = quoted(text.rpartition("with exception:" if kind == "cuda" else "] ")[2])
        if kind in ("stuck", "nccl") or (kind == "cuda" and rank is None):
            timeline.note(kind, Symptom(f"{'A rank' if rank is None else f'Rank {rank}'}'s watchdog says: {words}"))
        if rank is None:
            return
        if kind == "cuda" and not timeline.piece.get(Raised, rank):
            waited = timeline.cancelled or timeline.piece.get(Witness, rank) is not None
            timeline.note(rank, Raised(rank, "CUDA error", waited or is_consequence(words, rank), words))
        elif kind == "nccl":
            timeline.note(rank, Victim(rank))
        elif kind == "stuck":
            timeline.note((rank, kind), Remark(rank, f"Rank {rank}'s watchdog was stuck, as in a call into CUDA."))
        elif kind == "gil":
            timeline.note((rank, kind), Remark(rank, f"A thread of rank {rank} was holding the GIL."))

    def _read_other(self, line: Line) -> None:
        timeline = self._timeline
        if (stack := STACK.search(line.text)) and (rank := int(stack[1])) < MAX_RANKS:
            frames: list[str] = []
            for text in line.after(FRAMES_KEPT):
                if not ((frame := FRAME.search(text)) and int(frame[1]) == len(frames)):
                    break
                frames.append(quoted(f"{frame[2]} ({frame[3]})"))
            timeline.note(rank, Stack(rank, tuple(frames)))
        elif desync := DESYNC.search(line.text):
            timeline.fail()
            for local in map(int, re.findall(r"\b\d{1,6}\b", desync[1])):
                if local < MAX_RANKS:
                    timeline.note((local, desync[2]), Laggard(local, int(desync[2])))
        elif connecting := CONNECTING.search(line.text):
            timeline.fail()
            timeline.note("connecting", Symptom(f"A rank could not connect: {quoted(connecting[0])}"))
            if (waiter := excepthook_rank(line.text)) is not None:
                # Its "[0]" is the group's first member. A closed store says nothing of that rank.
                lacked = (0,) if re.search(r"wait timeout.*keys: /default_pg/0//cuda//\d+\b(?!:)", line.text) else ()
                timeline.note(waiter, Joining(waiter, lacked))


def _body(record: re.Match[str]) -> tuple[str, re.Match[str]] | None:
    for kind, pattern in BODIES.items():
        if body := pattern.match(record.string, record.end()):
            return kind, body
    return None


def _continuation(line: Line) -> str:
    """What a terminal may have wrapped onto the next lines."""
    rest = []
    for text in line.after(_WRAPPED_LINES):
        if NEW_RECORD.search(text):
            break
        rest.append("".join(text.split()))
    return "".join(rest)


def _tag(record: re.Match[str]) -> GroupTag | None:
    if not record["key"]:
        return None
    return GroupTag(record["key"], quoted(record["name"] or ""), not (record["guid"] or record["name"]))


def _count(digits: str) -> int:
    return int(digits) if 0 < int(digits) < _UNKNOWN else 0
