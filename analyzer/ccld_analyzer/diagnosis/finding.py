"""A finding: what one rule concludes about a job in one review."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..schema.verdicts import SILENCES, Remedy, Severity, Verdict, VerdictClass
from ..state.columns import Column
from ..state.ranks import Rank

# One bug in a script can strike every group of a job, and a thousand diagnoses say no more than a few.
MAX_SIMILAR = 16
MAX_PLACES, MAX_RANKS_OF_A_PLACE = 5, 16


class Hop(NamedTuple):
    """One step in a chain of waits: `ranks` wait in similar operations for `awaited`. Both are sorted rank numbers."""

    depth: int  # steps from the named ranks
    ranks: Column
    operation: str | None  # one example; None in a last hop that sums up all the deeper waits
    operations: int
    awaited: Column


class Where(NamedTuple):
    """A place in the code, and the ranks that are there."""

    frame: str  # "function (file:line)"
    ranks: tuple[int, ...]
    share: float | None = None  # of step time
    on_cpu: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    verdict: Verdict
    severity: Severity
    remedy: Remedy
    anchor: str  # names the first affected operation; the diagnosis's id is a hash of this text
    since: float
    culprits: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    left_pattern: tuple[int, ...] = ()  # where ranks disagree: the side whose calls left the pattern of earlier steps
    communicator: str | None = None
    slowdown: float | None = None
    where: tuple[Where, ...] = ()  # the most telling first
    nics: Mapping[int, str] = field(default_factory=dict)  # by rank
    # The named hosts whose fault an agent read from NVML or the kernel, and not from a ring.
    seen_by_agents: frozenset[str] = frozenset()
    witness: str | None = None  # the job's tenant, if the finding blames a host's hardware
    hung: bool = False  # fresh telemetry shows that live ranks are stuck
    memory: Mapping[Hashable, Any] = field(default_factory=dict)  # the rules get this back while it is open
    # Returns the chain of waits; call it in the same review. It is lazy because most reviews only confirm a diagnosis.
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


def with_total(findings: list[Finding], count: int) -> list[Finding]:
    """Add a line of evidence to each finding, if these are only the first of `count` similar findings."""
    more = (f"The job has {count - len(findings)} more like this, which are not listed.",) * (count > len(findings))
    return [replace(finding, evidence=finding.evidence + more) for finding in findings]


def numbers(ranks: Iterable[Rank]) -> tuple[int, ...]:
    return tuple(sorted({rank.number for rank in ranks}))


def hosts_of(ranks: Iterable[Rank]) -> frozenset[str]:
    return frozenset(rank.host for rank in ranks if rank.host)
