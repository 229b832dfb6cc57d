"""Reads a quiet rank's GPU utilisation. The GPU is busy if it waits in a kernel, and idle if its host has stalled."""

import numpy as np

from ....state.answers import GpuUse
from ....state.columns import Column
from ....state.job import Job
from ....state.ranks import STALE_AFTER_S, Rank

# NVML's figure covers up to a second, so a reading counts only once it has lasted longer.
_LASTING_S = 1.4


def lasting_use(rank: Rank, now: float) -> GpuUse | None:
    """Return how the rank has been using its GPU, or None if the reading has not lasted long enough yet."""
    survey = rank.survey
    if survey is None or now - survey.received_at > STALE_AFTER_S or not survey.gpu_readable:
        return GpuUse.UNKNOWN
    if survey.gpu_use is GpuUse.BUSY and rank.has_background_kernel:
        return GpuUse.UNKNOWN
    return survey.gpu_use if survey.gpu_use_s >= _LASTING_S else None


def using(job: Job, now: float, use: GpuUse, among: Column, *, lastingly: bool = True) -> Column:
    """Narrow a mask of ranks to the quiet ones whose GPU utilisation is `use`."""
    found = np.zeros(len(among), bool)
    ranks = job.rank_table.at(among & job.rank_table.is_quiet)
    alike = (rank for rank in ranks if rank.survey and rank.survey.gpu_use is use)
    found[[rank.row for rank in alike if lasting_use(rank, now) in (use, use if lastingly else None)]] = True
    return found
