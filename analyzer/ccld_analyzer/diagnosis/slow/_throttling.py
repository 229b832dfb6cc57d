"""Whether a late rank's GPU is held below the clocks of the others."""

import math
from typing import NamedTuple

import numpy as np

from ...state.hardware import GpuHealth
from ...state.job import Job
from ...state.ranks import Rank
from ..gpu_events import SLOWDOWNS
from ._statistics import sample

# NVML's clock event reasons. The first two are settings, and a busy GPU sits at its power cap; the rest are faults.
_REASONS = {
    0x2: "a clock setting",
    0x4: "its power cap",
    0x8: "a hardware slowdown",
    0x20: "a thermal slowdown",
    0x40: "a hardware thermal slowdown",
    0x80: "a power brake",
}
# Under one power cap, healthy GPUs' clocks differ by a few percent.
LEAST_DROP, _CLEAR_DROP = 0.04, 0.1
_GPUS_CONSULTED = 256


class Throttling(NamedTuple):
    text: str
    faulty: bool  # its cooling or its power supply is


def find_throttling(job: Job, slower: dict[Rank, float]) -> dict[Rank, Throttling]:
    """Among ranks that are slower by these shares."""
    consulted = job.rank_table.at(sample(np.arange(len(job.ranks)), _GPUS_CONSULTED))
    clocks = {rank: health.sm_mhz for rank in consulted if (health := _health(rank))}
    return {rank: found for rank, share in slower.items() if (found := _throttling(rank, share, clocks))}


def spelled_reasons(mask: int) -> str:
    return " and ".join(text for bit, text in _REASONS.items() if mask & bit)


def _throttling(rank: Rank, slower: float, clocks_mhz: dict[Rank, int]) -> Throttling | None:
    """The drop of its clock must explain a fair part of the share by which it is `slower`."""
    own = _health(rank)
    if own is None or not (reasons := spelled_reasons(own.throttle_reasons)):
        return None
    others = sorted(mhz for other, mhz in clocks_mhz.items() if other is not rank)
    faulty = bool(own.throttle_reasons & SLOWDOWNS)
    # Half of the others may be throttled too.
    usual = others[math.ceil(0.75 * (len(others) - 1))] if others else own.max_sm_mhz * faulty
    if not usual or 1 - own.sm_mhz / usual < max(LEAST_DROP, min(slower / 4, _CLEAR_DROP)):
        return None
    against = f"the job's other GPUs run at {usual} MHz" if others else f"it can run at {usual} MHz"
    held = f"is held at {own.sm_mhz} MHz by {reasons}"
    return Throttling(f"GPU {own.gpu.number} of rank {rank.number} {held}; {against}.", faulty)


def _health(rank: Rank) -> GpuHealth | None:
    gpus = rank.hardware.gpus if rank.hardware and rank.gpu else ()
    return next((health for health in gpus if rank.gpu and health.gpu.uuid == rank.gpu.uuid and health.sm_mhz), None)
