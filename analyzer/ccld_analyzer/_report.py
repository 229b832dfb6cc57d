"""The report, schema 1, as `--report` writes it and REST serves it. Later releases only add fields and values."""

from datetime import UTC, datetime

from pydantic import BaseModel, ConfigDict, Field


def moment(unix_s: float) -> datetime:
    return datetime.fromtimestamp(int(unix_s), UTC)


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True, extra="allow")


class NamedRank(_Model):
    rank: int | None
    host: str | None = None
    pid: int | None = None
    gpu: str | None = None
    gpu_index: int | None = None
    pci: str | None = None
    nic: str | None = None
    stack: list[str] | None = None


class Diagnosis(_Model):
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

    def verdict(self) -> tuple[object, ...]:
        """What must change for a person to be told again."""
        named = [[named.rank for named in side] for side in (self.culprits, self.suspects)]
        return self.kind, self.cause, self.severity, self.state, named

    def stacks(self) -> list[int | None]:
        """The named ranks whose stacks have come."""
        return [named.rank for named in self.culprits + self.suspects if named.stack]


class JobSummary(_Model):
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


class Report(JobSummary):
    diagnoses: list[Diagnosis] = []
