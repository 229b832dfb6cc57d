"""A cause of lateness: the straggler's GPU is throttled to a lower clock than the job's other GPUs."""

from dataclasses import replace

import numpy as np

from ...schema.verdicts import Remedy, Verdict
from ...state.hardware import GpuHealth
from ...state.ranks import Rank
from ..finding import Finding, hosts_of
from ..gpu_events import SLOWDOWNS
from ..wording import MAX_EVIDENCE_LINES, host_names, listed
from .measures.lateness import Lateness
from .measures.statistics import sample, upper_quartile
from .measures.view import View
from .stragglers import straggler_finding

_POWER_CAP = 0x4
# NVML's clock event reasons. The first two are not faults: a busy GPU normally runs at its power cap.
_REASONS = {
    0x2: "a clock setting",
    _POWER_CAP: "its power cap",
    0x8: "a hardware slowdown",
    0x20: "a thermal slowdown",
    0x40: "a hardware thermal slowdown",
    0x80: "a power brake",
}
# Under one power cap, healthy GPUs' clocks differ by a few percent.
MIN_CLOCK_DROP, _CLEAR_DROP = 0.04, 0.1
_GPUS_SAMPLED = 256


def find_throttling(view: View, late: list[Lateness]) -> Finding | None:
    clocks_mhz = _clocks_mhz(view)
    texts = {one.rank: text for one in late if (text := _throttling(one, clocks_mhz))}
    if not texts:
        return None
    finding = straggler_finding(view, [one for one in late if one.rank in texts])
    (first, *others), hosts = list(texts.values())[:MAX_EVIDENCE_LINES], host_names(texts)
    faulty = finding.culprits and all(one and one.throttle_reasons & SLOWDOWNS for one in map(_health, texts))
    return replace(
        finding,
        verdict=Verdict.THROTTLED,
        remedy=Remedy.DRAIN_HOST if faulty else Remedy.INVESTIGATE,
        seen_by_agents=hosts_of(texts),
        summary=f"{finding.summary} {first}",
        evidence=(*others, *finding.evidence),
        path=(*finding.path, "Is its GPU throttled to a lower clock than the other GPUs? Yes."),
        action=f"Check the cooling and power of {hosts} (`nvidia-smi -q -d PERFORMANCE`), and drain it."
        if faulty
        else f"Compare the power limit and clock settings (`nvidia-smi -q`) of {hosts} with those of other hosts.",
    )


def is_held_back(view: View, late: Lateness) -> bool:
    """Return whether a late rank's GPU is throttled by more than its power cap, under which healthy GPUs differ too."""
    own = _health(late.rank)
    return bool(
        own and describe_throttle_reasons(own.throttle_reasons & ~_POWER_CAP) and _throttling(late, _clocks_mhz(view))
    )


def describe_throttle_reasons(mask: int) -> str:
    return " and ".join(text for bit, text in _REASONS.items() if mask & bit)


def _clocks_mhz(view: View) -> dict[Rank, int]:
    sampled = view.job.rank_table.at(sample(np.arange(len(view.job.ranks)), _GPUS_SAMPLED))
    return {rank: health.sm_mhz for rank in sampled if (health := _health(rank))}


def _throttling(late: Lateness, clocks_mhz: dict[Rank, int]) -> str | None:
    """Return a sentence on a late rank's GPU, if it is throttled by enough to explain a fair part of the lateness."""
    own = _health(late.rank)
    if own is None or not (reasons := describe_throttle_reasons(own.throttle_reasons)):
        return None
    others = [mhz for other, mhz in clocks_mhz.items() if other is not late.rank]
    # The upper quartile, because half of the other GPUs may be throttled too.
    usual = upper_quartile(others) if others else own.max_sm_mhz * bool(own.throttle_reasons & SLOWDOWNS)
    if not usual or 1 - own.sm_mhz / usual < max(MIN_CLOCK_DROP, min(late.cost / 4, _CLEAR_DROP)):
        return None
    against = f"The job's other GPUs run at {usual} MHz." if others else f"It can run at {usual} MHz."
    return f"GPU {own.gpu.number} of {listed([late.rank])} is throttled to {own.sm_mhz} MHz by {reasons}. {against}"


def _health(rank: Rank) -> GpuHealth | None:
    gpus = rank.hardware.gpus if rank.hardware and rank.gpu else ()
    return next((health for health in gpus if rank.gpu and health.gpu.uuid == rank.gpu.uuid and health.sm_mhz), None)
