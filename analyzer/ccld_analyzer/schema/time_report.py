"""The time report: where a job's time goes, and what to fix. Later releases only add fields and values."""

from pydantic import Field

from .model import Model


class Parts(Model):
    """The four parts of a job's time. They add up to the total."""

    computation: float
    waiting: float = Field(description="waiting for late ranks, or for other pipeline stages")
    transfer: float
    launch_overhead: float


class Bandwidth(Model):
    communicator: str
    ranks: int
    first_rank: int | None = Field(description="its lowest known rank, to tell communicators of one name apart")
    operation: str
    bytes: int = Field(description="the whole buffer, as nccl-tests counts it; sizes within 19% are averaged")
    per_second: float = Field(description="operations per second on each rank")
    per_step: float | None
    seconds: float | None = Field(description="the time of one operation, on the last rank to arrive")
    fixed_seconds: float | None = Field(description="the part of `seconds` that does not depend on the size")
    algorithm_bytes_per_second: float | None
    bus_bytes_per_second: float | None


class Fix(Model):
    fix: str = Field(
        description="replace_straggler, mend_link, balance_work, fuse_collectives, overlap_transfers, add_cores or "
        "schedule_gc"
    )
    gain: float = Field(description="what the fix could save, as a share of step time; see `upper_bound`")
    # Reports without this field called every gain the most that its fix could save.
    upper_bound: bool = Field(
        default=True, description="true if the fix saves up to `gain`, maybe far less; false if `gain` is an estimate"
    )
    proven: bool = Field(description="false if that time may already overlap computation that ccld cannot see")
    ranks: list[int] = Field(default=[], description="the culprits of the diagnosis")
    diagnosis: str | None = Field(default=None, description="the id of the diagnosis behind the fix")
    summary: str
    action: str


class TimeReport(Model):
    seconds: float = Field(default=0, description="the length of the measured window, for a typical rank")
    steps: int | None = Field(default=None, description="steps in the window; null if no optimizer is seen")
    step_seconds: float | None = None
    shares: Parts | None = Field(default=None, description="shares of the window, over all ranks; null until known")
    step_parts: Parts | None = Field(default=None, description="`shares`, as seconds per step")
    hidden_share: float | None = Field(
        default=None, description="the share of communication that overlaps computation; null if ccld cannot see it"
    )
    fixes: list[Fix] = Field(default=[], description="proven fixes first, then the largest gain first")
    halted_by: list[str] = Field(
        default=[], description="the ids of the crashes, hangs and mismatches that stand; with any, there are no fixes"
    )
    bandwidths: list[Bandwidth] = Field(default=[], description="the costliest of each type and size first")
    more_bandwidths: int = Field(default=0, description="the number of rows left out of `bandwidths`")
    gpu_hours: float = Field(description="the number of ranks times the job's age")
    lost_gpu_hours: float = Field(description="lost to hangs and slowdowns, while they were above `info`")
    not_computing_gpu_hours: float = Field(
        description="spent in waiting, transfer and launch overhead, diagnosed or not"
    )
    notes: list[str] = Field(default=[], description="the limits of these figures, in sentences")
