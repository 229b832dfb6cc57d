"""Where a job's time goes, as REST serves it. Later releases only add fields and values."""

from pydantic import Field

from .model import Model


class Parts(Model):
    """They add up to the whole."""

    computation: float
    waiting: float = Field(description="for late ranks, and in a pipeline for other stages")
    transfer: float
    launch_overhead: float


class Bandwidth(Model):
    communicator: str
    ranks: int
    first_rank: int | None = Field(description="the lowest of them that is known, since communicators share names")
    operation: str
    bytes: int = Field(description="the whole buffer, as nccl-tests counts it; a mean, where sizes are within 19%")
    per_second: float = Field(description="operations on each rank")
    per_step: float | None
    seconds: float | None = Field(description="of one operation, on the last rank to come")
    fixed_seconds: float | None = Field(description="the part of that which its bytes do not explain")
    algorithm_bytes_per_second: float | None
    bus_bytes_per_second: float | None


class Fix(Model):
    fix: str = Field(
        description="replace_straggler, mend_link, balance_work, fuse_collectives, overlap_transfers, add_cores or "
        "schedule_gc"
    )
    gain: float = Field(description="the most that it could save, as a share of step time")
    proven: bool = Field(description="false if computation that ccld cannot see may hide that time already")
    ranks: list[int] = Field(default=[], description="the culprits of its diagnosis")
    diagnosis: str | None = Field(default=None, description="the id of the one that it rests on")
    summary: str
    action: str


class TimeReport(Model):
    seconds: float = Field(default=0, description="the recent time that is split, for a typical rank")
    steps: int | None = Field(default=None, description="in that time; null with no optimizer, as is `step_seconds`")
    step_seconds: float | None = None
    shares: Parts | None = Field(default=None, description="of that time, over all ranks; null until it is known")
    step_parts: Parts | None = Field(default=None, description="the same, as seconds of a step")
    hidden_share: float | None = Field(default=None, description="of communication; null where it cannot be seen")
    fixes: list[Fix] = Field(default=[], description="those that are proven first, and then by gain")
    bandwidths: list[Bandwidth] = Field(default=[], description="the costliest of each shape first")
    more_bandwidths: int = Field(default=0, description="how many are left out")
    gpu_hours: float = Field(description="its ranks times its age")
    lost_gpu_hours: float = Field(description="to the hangs and slowdowns that have been diagnosed")
    not_computing_gpu_hours: float = Field(description="in waiting, transfer and launch overhead, diagnosed or not")
    notes: list[str] = Field(default=[], description="what limits these figures, a sentence or two each")
