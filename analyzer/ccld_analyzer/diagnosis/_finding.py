"""What the engine concludes at one moment, and the phrases that its rules share."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..schema.verdicts import SILENCES, Remedy, Severity, Verdict, VerdictClass
from ..state._columns import Column
from ..state._ranks import Rank

_RANGES_LISTED = 8
# One bug in a script can strike every group of a job, and a thousand diagnoses say no more than a few.
MOST_ALIKE = 16


class Hop(NamedTuple):
    """Ranks that wait in like operations, and those that they wait for. Both are sorted numbers."""

    depth: int
    ranks: Column
    operation: str | None  # one of them; None for all the waits that were not followed
    operations: int
    awaited: Column


@dataclass(frozen=True, kw_only=True)
class Finding:
    verdict: Verdict
    severity: Severity
    remedy: Remedy
    anchor: str  # the first affected operation, from which the diagnosis's id follows
    since: float
    culprits: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    communicator: str | None = None
    slowdown: float | None = None
    nics: Mapping[int, str] = field(default_factory=dict)  # by rank
    # The named hosts whose fault an agent read from NVML or the kernel, and not from a ring.
    seen_by_agents: frozenset[str] = frozenset()
    witness: str | None = None  # the tenant whose job it is, if it convicts a host's hardware
    hung: bool = False  # live ranks are stuck in it, by fresh telemetry
    memory: Mapping[Hashable, Any] = field(default_factory=dict)  # handed back to the rules while it stays open
    # Worked out on demand, in the same review, since most reviews only confirm a diagnosis.
    trace: Callable[[], list[Hop]] = field(default=list, compare=False, repr=False)
    summary: str
    evidence: tuple[str, ...]
    path: tuple[str, ...]
    action: str

    @property
    def kind(self) -> VerdictClass:
        return self.verdict.kind

    @property
    def cause(self) -> str:
        return self.verdict.cause

    @property
    def named(self) -> tuple[int, ...]:
        return self.culprits + self.suspects

    @property
    def involved(self) -> frozenset[int]:
        return frozenset(self.named + self.waiting)

    @property
    def about_silence(self) -> bool:
        return self.verdict in SILENCES


def first_of(findings: list[Finding], count: int) -> list[Finding]:
    """These stand for so many of one kind."""
    more = (f"The job has {count - len(findings)} more like this, which are not listed.",) * (count > len(findings))
    return [replace(finding, evidence=finding.evidence + more) for finding in findings]


def numbers(ranks: Iterable[Rank]) -> tuple[int, ...]:
    return tuple(sorted({rank.number for rank in ranks}))


def hosts_of(ranks: Iterable[Rank]) -> frozenset[str]:
    return frozenset(rank.host for rank in ranks if rank.host)


def listed(ranks: Iterable[Rank]) -> str:
    """As in "rank 2" or "ranks 0-3, 7"."""
    ordered = numbers(ranks)
    spans: list[list[int]] = []
    for number in ordered:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    parts = [f"{a}" if a == b else f"{a}, {b}" if b == a + 1 else f"{a}-{b}" for a, b in spans[:_RANGES_LISTED]]
    more = sum(b - a + 1 for a, b in spans[_RANGES_LISTED:])
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(parts)}" + (f" and {more} more" if more else "")


def located(ranks: Iterable[Rank]) -> str:
    """As in "Rank 2 on node-a", to begin a sentence."""
    ranks = list(ranks)
    hosts = sorted({rank.host for rank in ranks if rank.host})
    where = "" if not hosts else f" on {', '.join(hosts)}" if len(hosts) <= 2 else f" on {len(hosts)} hosts"
    return listed(ranks).capitalize() + where


def have(ranks: Iterable[Rank]) -> str:
    return "has" if len(numbers(ranks)) == 1 else "have"


def stack_command(ranks: Iterable[Rank], verb: str = "dump") -> str:
    rank = min(ranks, key=lambda rank: rank.number)
    return f"`py-spy {verb} --pid {rank.pid or 'PID'}` on {rank.host or 'its host'}"
