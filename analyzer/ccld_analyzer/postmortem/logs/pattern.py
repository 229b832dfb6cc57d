"""The two ways to recognise text in a log: a LogPattern for one line, and a Parser for a record of several lines."""

import re
from collections.abc import Callable
from typing import NamedTuple

from .facts import Fact, Symptom, record
from .prefixes import Origin, quoted
from .scan import Keyword, Line
from .timeline import Timeline

# Each distinct keyword costs one pass over the log, so several programs share these.
ERROR_KEYWORD = re.compile(rb"rror: (?:CUDA |NCCL e|Detected \d|(?<=srun: error: )|(?<=CUDA error: ))")
EXIT_KEYWORD = re.compile(rb"xit(?:ed on signal|ed with non-zero|s with return code)")
NCCL_KEYWORD = re.compile(rb"NCCL (?:WARN|INFO Bootstrap ?:|communicator)")


class LogPattern(NamedTuple):
    """One type of log line. To add one, put it in PATTERNS in its program's file under patterns/.

    Within one file, the first pattern that gives a fact for a line wins. A test reads every example.
    """

    keyword: Keyword  # text that every such line contains. Lines with no keyword are never decoded.
    regex: str  # searched for in the line, after colours are removed
    fact: Callable[[re.Match[str], Origin], Fact | list[Fact]]  # returns [] to ignore the line
    examples: tuple[str, ...]


class Parser(NamedTuple):
    """A function that is called for each line with one of the keywords, and may read the lines around it."""

    keywords: tuple[Keyword, ...]
    read: Callable[[Line, Timeline], None]
    examples: tuple[str, ...] = ()


def parser_of(patterns: tuple[LogPattern, ...]) -> Parser:
    """Return a parser that records the facts of the first pattern that matches a line."""
    searches = [(re.compile(pattern.regex, re.ASCII).search, pattern.fact) for pattern in patterns]

    def read(line: Line, timeline: Timeline) -> None:
        for search, make_fact in searches:
            if (match := search(line.text)) and (found := make_fact(match, line.origin)):
                for fact in found if isinstance(found, list) else [found]:
                    record(fact, timeline)
                return

    return Parser(tuple(pattern.keyword for pattern in patterns), read)


def launcher_says(match: re.Match[str], origin: Origin) -> Symptom:
    """Return a symptom that quotes a launcher's line. If the regex has a group `kind`, lines are grouped by it."""
    return crash(match.groupdict().get("kind") or match[0], f"The launcher says: {quoted(match[0])}")


def crash(kind: str, sentence: str) -> Symptom:
    """Return a symptom of which only the first is kept, among those whose `kind` begins with the same words."""
    return Symptom(re.sub(r"\d", "", kind)[:16], sentence, keep_first=True)
