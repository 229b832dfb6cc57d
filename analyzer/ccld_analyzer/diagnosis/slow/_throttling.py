"""Whether a late rank's GPU is held below the clocks of the others."""

from typing import NamedTuple

import numpy as np

from ...state._hardware import GpuHealth
from ...state._job import Job, Rank

# NVML's clock event reasons. The first two are settings, and a busy GPU sits at its power cap; the rest are faults.
_REASONS = {
    0x2: "a clock setting",
    0x4: "its power cap",
    0x8: "a hardware slowdown",
    0x20: "a thermal slowdown",
    0x40: "a hardware thermal slowdown",
    0x80: "a power brake",
}
_FAULTS = 0x8 | 0x20 | 0x40 | 0x80
# Under one power cap, healthy GPUs' clocks differ by a few percent.
_LEAST_DROP, _CLEAR_DROP = 0.04, 0.1


class Throttling(NamedTuple):
    text: str
    faulty: bool  # its cooling or its power supply is


def throttling(job: Job, rank: Rank, slower: float) -> Throttling | None:
    """The drop of its clock must explain a fair part of the share by which it is `slower`."""
    own = _health(rank)
    if own is None or not (reasons := [text for bit, text in _REASONS.items() if own.throttle_reasons & bit]):
        return None
    others = [health.sm_mhz for other in job.ranks.values() if other is not rank and (health := _health(other))]
    faulty = bool(own.throttle_reasons & _FAULTS)
    # Half of the others may be throttled too.
    usual = int(np.quantile(others, 0.75, method="higher")) if others else own.max_sm_mhz * faulty
    if not usual or 1 - own.sm_mhz / usual < max(_LEAST_DROP, min(slower / 4, _CLEAR_DROP)):
        return None
    against = f"the job's other GPUs run at {usual} MHz" if others else f"it can run at {usual} MHz"
    held = f"is held at {own.sm_mhz} MHz by {' and '.join(reasons)}"
    return Throttling(f"GPU {own.gpu.number} of rank {rank.number} {held}; {against}.", faulty)


def _health(rank: Rank) -> GpuHealth | None:
    gpus = rank.hardware.gpus if rank.hardware and rank.gpu else ()
    return next((health for health in gpus if rank.gpu and health.gpu.uuid == rank.gpu.uuid and health.sm_mhz), None)
