"""The report (schema 1) that `--report` writes and REST serves, and the rule for which hosts to drain.

Later releases only add fields and values. Fields hold plain strings, not enums, so an older `ccld run` can read them.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby, islice
from typing import Self, TypeVar

from pydantic import Field, computed_field

from .model import ComputedModel, Model
from .node_names import is_node_name
from .time_report import TimeReport
from .verdicts import Remedy, Severity, Verdict, VerdictClass

_VERDICTS: dict[tuple[str, str], Verdict] = {(verdict.kind, verdict.cause): verdict for verdict in Verdict}
_MAX_SPANS = 16
_Dated = TypeVar("_Dated", bound=Model)


def moment(unix_s: float) -> datetime:
    return datetime.fromtimestamp(int(unix_s), UTC)


def shifted(dated: _Dated, step_s: float) -> _Dated:
    """Return a copy of a model with all of its times moved by `step_s` seconds."""
    step = timedelta(seconds=round(step_s))
    return dated.model_copy(update={name: at + step for name, at in dated if isinstance(at, datetime)})


def rank_spans(ordered: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yield the first and last number of each run of consecutive ranks."""
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = list(pairs)
        yield run[0][1], run[-1][1]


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
    spans: list[tuple[int, int]] = Field(description=f"first and last of consecutive ranks; at most {_MAX_SPANS}")

    @classmethod
    def of(cls, ordered: Sequence[int]) -> Self:
        return cls(count=len(ordered), spans=list(islice(rank_spans(ordered), _MAX_SPANS)))


class Waiting(Model):
    depth: int = Field(description="0: includes a named rank; 1: waits for a named rank; 2: waits for depth 1; ...")
    ranks: RankSet
    operation: str | None = Field(description="an example; null in the entry for all waits that were not traced")
    operations: int
    awaited: RankSet


class CodePlace(Model):
    frame: str = Field(description="`function (file:line)`")
    ranks: list[int] = Field(description="the ranks that are there; at most 16")
    share: float | None = Field(default=None, description="the share of step time that they spend there")
    on_cpu: bool | None = Field(default=None, description="whether they compute there, as opposed to waiting")


class Diagnosis(ComputedModel):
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
    where: list[CodePlace] = Field(default=[], description="up to 5 places in the code, the most telling first")
    witness: str | None = Field(
        default=None, description="whose job showed a hardware fault, as `user:UID` or `namespace:NAME`"
    )
    info_until: datetime | None = Field(
        default=None, description="when it rose above `info`, if it ever did; the time before does not count as lost"
    )

    @property
    def verdict(self) -> Verdict | None:
        """Return the class and cause as one value, or None if only a newer release knows them."""
        return _VERDICTS.get((self.kind, self.cause))

    @computed_field(description="the hosts that should be drained; each is safe to use as one Slurm node name")  # type: ignore[prop-decorator]
    @property
    def drain_hosts(self) -> list[str]:
        return hosts_to_drain(self)

    def headline(self) -> tuple[object, ...]:
        """Return the parts of the diagnosis whose change is worth telling a person about."""
        named = [[named.rank for named in side] for side in (self.culprits, self.suspects)]
        return self.kind, self.cause, self.severity, self.state, named

    def facts(self) -> tuple[object, ...]:
        """Return the parts of the diagnosis that are published as soon as they change. The rest waits for a refresh."""
        return self.headline(), self.remedy, self.stacks(), [place.frame for place in self.where]

    def blamed_hosts(self) -> set[str]:
        """Return the culprits' hosts, and any host whose port is down, though its ranks are only suspects."""
        failed = (self.kind, self.remedy) == (VerdictClass.HARDWARE_FAULT, Remedy.DRAIN_HOST)
        named = self.culprits + (self.suspects if failed else [])
        return {rank.host for rank in named if rank.host and self.severity != Severity.INFO}

    def current_remedy(self) -> str:
        """Return the remedy that still applies. After a recovery, only a failed GPU is a reason to drain."""
        healed = self.resolution == "recovered" and self.verdict is not Verdict.GPU_FAULT
        return Remedy.INVESTIGATE if healed and self.remedy == Remedy.DRAIN_HOST else self.remedy

    def current_witness(self) -> str | None:
        """Return the tenant whose job showed this hardware fault, or None if the job has recovered from it."""
        return None if self.resolution == "recovered" else self.witness

    def halts_job(self) -> bool:
        """Return whether this is a crash, a hang or a mismatch that the job has not recovered from."""
        fault = self.severity != Severity.INFO or self.remedy == Remedy.RESTART_JOB
        stops = self.slowdown is None and self.verdict is not Verdict.TELEMETRY_MISSING
        return fault and stops and self.resolution in (None, "job_ended")

    def stacks(self) -> list[int | None]:
        """Return the named ranks whose Python stacks have arrived."""
        return [named.rank for named in self.culprits + self.suspects if named.stack]


def hosts_to_drain(diagnosis: Diagnosis) -> list[str]:
    """Return the hosts that should be drained, leaving out any name that Slurm would not read as one node."""
    drain = diagnosis.current_remedy() == Remedy.DRAIN_HOST
    return sorted(filter(is_node_name, diagnosis.blamed_hosts())) if drain else []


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
    blind_spots: list[str] = Field(default=[], description="what ccld cannot see in this job, in sentences")
    state: str | None = Field(default=None, description="running, silent (no agent reports it) or ended")
    started_at: datetime | None = None
    ended_at: datetime | None = None
    last_heard_at: datetime | None = Field(default=None, description="when a rank was last known to be alive")
    time: TimeReport | None = Field(default=None, description="the time report of an ended job; null in lists")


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


class Host(ComputedModel):
    host: str
    convictions: int
    jobs: int = Field(description="the number of different jobs in which the host was blamed")
    open: int
    remedy: str = Field(description="drain_host if any diagnosis of the host has that remedy; otherwise investigate")
    last_convicted_at: datetime
    latest: list[Conviction] = Field(description="up to 5 diagnoses that blame the host, newest first")

    @computed_field(description="this host, if it should be drained and is safe to use as one Slurm node name")  # type: ignore[prop-decorator]
    @property
    def drain_hosts(self) -> list[str]:
        return [self.host] if self.remedy == Remedy.DRAIN_HOST and is_node_name(self.host) else []
