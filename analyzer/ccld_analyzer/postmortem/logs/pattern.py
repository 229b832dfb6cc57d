"""LogPattern, which describes one type of log line, and the function that applies patterns to a log."""

import re
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple

from .facts import Symptom
from .prefixes import quoted
from .scan import Keyword, Line, lines_with
from .timeline import Timeline

# Each distinct keyword costs one pass over the log, so several programs share these.
ERROR_KEYWORD = re.compile(rb"rror: (?:CUDA |NCCL e|Detected \d|(?<=srun: error: )|(?<=CUDA error: ))")
EXIT_KEYWORD = re.compile(rb"xit(?:ed on signal|ed with non-zero|s with return code)")
NCCL_KEYWORD = re.compile(rb"NCCL (?:WARN|INFO Bootstrap ?:|communicator)")


class LogPattern(NamedTuple):
    """One type of log line. To add one, put it in PATTERNS in its program's file under patterns/."""

    keyword: Keyword  # text that every such line contains. Lines with no keyword are never decoded.
    regex: str  # searched for in the line, after colours are removed
    note: Callable[[re.Match[str], Line, Timeline], None]  # records what the line shows; it may read nearby lines
    examples: tuple[str, ...]  # a test reads each of these


def apply_patterns(programs: Sequence[Sequence[LogPattern]], stream: BinaryIO, timeline: Timeline) -> set[int]:
    """Pass each line to the first matching pattern of each program. Return the indexes of programs that had a line."""
    searches = [[(re.compile(one.regex, re.ASCII).search, one.note) for one in patterns] for patterns in programs]
    seen: set[int] = set()
    for line, indexes in lines_with(stream, [[one.keyword for one in patterns] for patterns in programs]):
        seen.update(indexes)
        for index in indexes:
            for search, note in searches[index]:
                if match := search(line.text):
                    note(match, line, timeline)
                    break
    return seen


def launcher_says(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    """Record a symptom that quotes a launcher's line. If the regex has a group `kind`, one line of each is kept."""
    note_crash(timeline, match.groupdict().get("kind") or match[0], f"The launcher says: {quoted(match[0])}")


def note_crash(timeline: Timeline, kind: str, sentence: str) -> None:
    """Record a symptom, unless there is already one whose `kind` begins with the same words."""
    timeline.fail()
    if (kind := re.sub(r"\d", "", kind)[:16]) not in timeline.piece.by_key(Symptom):
        timeline.note(Symptom(kind, sentence))
