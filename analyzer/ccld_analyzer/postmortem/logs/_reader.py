"""Reads logs of any size, and adds up what they say of the last attempt that failed."""

import re
import time
from collections.abc import Hashable
from typing import BinaryIO, Protocol

from .._evidence import Evidence, LinkTrouble, Unreadable
from ._attempts import MOST_FACTS, Latest, Span, Timeline
from ._facts import Folded, Symptom, WorldSize
from ._groups import fold_groups
from ._kernel import Kernel
from ._launchers import Launchers
from ._lines import Keyword, Line, lines_with
from ._nccl import Nccl
from ._prefixes import ZONES_S, clock_of, unix_time_of
from ._processes import fold_endings, fold_links, fold_places, has_own_death
from ._tracebacks import Tracebacks
from ._watchdog import Watchdog

_MOST_SYMPTOMS = 6
# Beyond the zones, for a job that is slow to end after its timeout.
_ENDING_S = 3600
_NAMES = {
    # slurm-8841.out
    "job": re.compile(r"slurm-(\d{3,12})(?!\d)", re.ASCII),
    # torchrun --log-dir: none_ab12/attempt_1/3/stderr.log
    "attempt": re.compile(r"\battempt_(\d{1,6})/", re.ASCII),
}


class _Parser(Protocol):
    keywords: tuple[Keyword, ...]

    def read(self, line: Line) -> None: ...


class _RasText:
    # Communicators... (0.00s)
    keywords: tuple[Keyword, ...] = (b"Communicators... (",)
    seen = False

    def read(self, line: Line) -> None:
        self.seen = True


class Logs:
    def __init__(self) -> None:
        self.latest = Latest()
        self.kernel = Kernel()
        self.hosts: dict[str, str] = {}  # names by address, once folded
        self._folded = False

    def is_apart_from(self, start: float, end: float) -> bool:
        """Whether the failure was at another time than between those Unix times, whatever the logs' zone."""
        span, slack_s = self.latest.attempt.span, ZONES_S + _ENDING_S
        return span is not None and not span.overlaps(Span(clock_of(start) - slack_s, clock_of(end) + slack_s))

    def fold(self, evidence: Evidence) -> None:
        if self._folded:
            return
        self._folded, attempt = True, self.latest.attempt
        if "job" in attempt.marks:
            evidence.job = evidence.job or f"slurm-{attempt.marks['job']}"
        number = attempt.marks.get("attempt")
        evidence.attempt = number if isinstance(number, int) else attempt.restarts or self.latest.earlier
        if attempt.span:
            evidence.failed_at = unix_time_of(attempt.span.start, time.time())
        for (size,) in attempt.all(WorldSize):
            evidence.world_size = evidence.world_size or size
        self.hosts = fold_places(attempt, evidence)
        fold_endings(attempt, evidence)
        fold_groups(attempt, evidence)
        fold_links(attempt, evidence, self.hosts)
        self.kernel.fold(evidence, attempt, self.hosts)
        evidence.symptoms += [symptom.sentence for symptom in attempt.all(Symptom)[:_MOST_SYMPTOMS]]
        closed = [error for error in evidence.link_errors if error.trouble is LinkTrouble.CLOSED_BY_PEER]
        # Connections also close as a healthy job ends.
        if closed and not (attempt.failed or "closed" in attempt.marks):
            evidence.symptoms.append(f"NCCL on {closed[0].host or 'a host'} says: {closed[0].line}")
        if attempt.failed and not (evidence.symptoms or _shows_a_failure(evidence)):
            evidence.symptoms.append("The logs show that an operation failed, but not on which rank.")
        self._add_caveats(evidence)

    def _add_caveats(self, evidence: Evidence) -> None:
        attempt, caveats = self.latest.attempt, evidence.caveats
        dumped = any(process.dumped for process in evidence.processes.values())
        if folded := attempt.all(Folded):
            evidence.unsure |= not dumped and (not has_own_death(evidence) or any(one.traceback for one in folded))
            caveats.append(
                "Ray has folded several workers' lines into one, which hides how they differ. Give each worker's own "
                "file from Ray's log folder, or run with RAY_DEDUP_LOGS=0."
            )
        if self.latest.earlier:
            caveats.append("The logs hold several attempts or jobs. Only the last that failed is judged.")
        if self.latest.restarted:
            caveats.append("The job was started again after this failure.")
        if attempt.full:
            evidence.unsure = True
            caveats.append(f"The logs hold over {MOST_FACTS:,} distinct facts, and the rest were left out.")
        if attempt.size and not (attempt.failed or evidence.groups or evidence.link_errors):
            caveats.append("The logs show no timeout or error. A job that hangs prints nothing until its timeout.")


def _shows_a_failure(evidence: Evidence) -> bool:
    positions = (one for group in evidence.groups.values() for one in group.positions.values())
    return (
        any(error.trouble is not LinkTrouble.CLOSED_BY_PEER for error in evidence.link_errors)
        or any(position.failed is not None for position in positions)
        or any(process.death for process in evidence.processes.values())
    )


def read_log(stream: BinaryIO, name: str, evidence: Evidence) -> bool:
    """False if it has no line of use. What it says reaches `evidence` when that is folded."""
    logs = evidence.draft(Logs)
    marks: dict[Hashable, Hashable] = {key: int(told[-1]) for key, one in _NAMES.items() if (told := one.findall(name))}
    timeline, kernel, ras = Timeline(marks), logs.kernel, _RasText()
    kernel.file, kernel.lines = name, 0
    parsers: list[_Parser] = [Launchers(timeline, name), Tracebacks(timeline), Watchdog(timeline), Nccl(timeline)]
    keywords = [(keyword, parser) for parser in (*parsers, kernel, ras) for keyword in parser.keywords]
    for line, interested in lines_with(stream, keywords):
        for parser in interested:
            parser.read(line)
    timeline.cut()
    own = timeline.latest
    if own.attempt.size or own.attempt.failed:
        earlier = max(logs.latest.earlier, own.earlier)
        logs.latest.add(own.attempt)
        logs.latest.earlier = max(logs.latest.earlier, earlier)
        logs.latest.restarted |= own.restarted and not own.attempt.is_apart_from(logs.latest.attempt)
        return True
    if ras.seen:
        raise Unreadable("it is a RAS report in text; take one in JSON, with `ncclras -f json` (NCCL 2.28.7 or later)")
    return bool(kernel.lines)
