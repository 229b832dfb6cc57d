"""The report, schema 1, as `--report` writes it and REST serves it. Later releases only add fields and values."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby, islice
from typing import Self, TypeVar

from pydantic import Field

from .model import Model
from .time_report import TimeReport
from .verdicts import Remedy, Severity, Verdict, VerdictClass

_VERDICTS: dict[tuple[str, str], Verdict] = {(verdict.kind, verdict.cause): verdict for verdict in Verdict}
_MOST_SPANS = 16
_Dated = TypeVar("_Dated", bound=Model)


def moment(unix_s: float) -> datetime:
    return datetime.fromtimestamp(int(unix_s), UTC)


def shifted(dated: _Dated, step_s: float) -> _Dated:
    """Return a copy with all of its times moved by so much."""
    step = timedelta(seconds=round(step_s))
    return dated.model_copy(update={name: at + step for name, at in dated if isinstance(at, datetime)})


class NamedRank(Model):
    rank: int | None
    host: str | None = None
    pid: int | None = None
    gpu: str | None = None
    gpu_index: int | None = None
    pci: str | None = None
    nic: str | None = None
    stack: list[str] | None = None


class RankSet(Model):
    count: int
    spans: list[tuple[int, int]] = Field(description=f"first and last of each run of ranks; at most {_MOST_SPANS}")

    @classmethod
    def of(cls, ordered: Sequence[int]) -> Self:
        runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]))
        return cls(count=len(ordered), spans=[(run[0], run[-1]) for run in islice(runs, _MOST_SPANS)])


class Waiting(Model):
    depth: int = Field(description="0: a named rank is in it; 1: it waits for a named rank; 2: for one of those; ...")
    ranks: RankSet
    operation: str | None = Field(description="one of the operations; null for all waits that were not followed")
    operations: int
    awaited: RankSet


class Diagnosis(Model):
    id: str
    job: str
    attempt: int
    kind: str = Field(validation_alias="class", serialization_alias="class")
    cause: str
    severity: str
    remedy: str
    state: str
    resolution: str | None
    started_at: datetime
    detected_at: datetime
    updated_at: datetime
    resolved_at: datetime | None
    culprits: list[NamedRank]
    suspects: list[NamedRank]
    waiting: list[int]
    communicator: str | None
    slowdown: float | None
    summary: str
    evidence: list[str]
    path: list[str]
    action: str
    waits: list[Waiting] = Field(default=[], description="who waits for whom in a hang, nearest the named ranks first")
    witness: str | None = Field(
        default=None, description="whose job convicted a host's hardware, as `user:UID` or `namespace:NAME`"
    )

    @property
    def verdict(self) -> Verdict | None:
        """Return None for a class and cause that only a newer release knows."""
        return _VERDICTS.get((self.kind, self.cause))

    def headline(self) -> tuple[object, ...]:
        """What must change for a person to be told again."""
        named = [[named.rank for named in side] for side in (self.culprits, self.suspects)]
        return self.kind, self.cause, self.severity, self.state, named

    def convicted_hosts(self) -> set[str]:
        """A port that is down convicts its host, though the ranks there are only suspected of using it.

        The status page has this rule and the next in drain.js.
        """
        failed = (self.kind, self.remedy) == (VerdictClass.HARDWARE_FAULT, Remedy.DRAIN_HOST)
        named = self.culprits + (self.suspects if failed else [])
        return {rank.host for rank in named if rank.host and self.severity != Severity.INFO}

    def lasting_remedy(self) -> str:
        """A link that came back is no reason to drain, nor is a slowdown that passed. A failed GPU stays one."""
        healed = self.resolution == "recovered" and self.verdict is not Verdict.GPU_FAULT
        return Remedy.INVESTIGATE if healed and self.remedy == Remedy.DRAIN_HOST else self.remedy

    def lasting_witness(self) -> str | None:
        """Return the tenant whose word can confirm another's. A fault that has passed confirms nothing."""
        return None if self.resolution == "recovered" else self.witness

    def stacks(self) -> list[int | None]:
        """The named ranks whose stacks have come."""
        return [named.rank for named in self.culprits + self.suspects if named.stack]


class JobSummary(Model):
    version: int = Field(default=1, validation_alias="schema", serialization_alias="schema")
    job: str | None = None
    name: str | None = None
    attempt: int | None = None
    user: str | None = None
    world_size: int | None = None
    ranks_seen: int = 0
    operations: int = 0
    dropped_records: int = 0
    blind_spots: list[str] = Field(default=[], description="what ccld cannot see of this job, a sentence or two each")
    state: str | None = Field(default=None, description="running, silent (no agent reports it) or ended")
    started_at: datetime | None = None
    ended_at: datetime | None = None
    last_heard_at: datetime | None = Field(default=None, description="when a rank was last known to be alive")
    time: TimeReport | None = Field(default=None, description="where its time went, once it has ended; null in lists")


class Report(JobSummary):
    diagnoses: list[Diagnosis] = Field(default=[])


class Conviction(Model):
    id: str
    job: str
    attempt: int
    kind: str = Field(validation_alias="class", serialization_alias="class")
    cause: str
    remedy: str
    detected_at: datetime


class Host(Model):
    host: str
    convictions: int
    jobs: int = Field(description="the different jobs in which it was convicted")
    open: int
    remedy: str = Field(description="drain_host if that is the remedy of any of its convictions, and else investigate")
    last_convicted_at: datetime
    latest: list[Conviction] = Field(description="up to 5, newest first")
