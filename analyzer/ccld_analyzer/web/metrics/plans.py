"""The metrics of a trainer's plans. Steps differ by design and scrapes are rare, so each is a mean of recent steps."""

from collections.abc import Iterator

import numpy as np

from ...monitor.views.plan_sheet import PlanSheet
from .families import Sample

_STEPS_AVERAGED = 16
PLAN_FAMILIES = {
    "ccld_job_planned_seconds": ("A rank's planned computing time in a step.", ("of",)),
    "ccld_job_measured_seconds": ("A rank's measured computing time in a step.", ("of",)),
    "ccld_job_plan_parallel_size": ("A rank's largest sequence-parallel size in a step.", ("of",)),
    "ccld_job_plan_passes": ("A rank's gradient accumulation passes in a step.", ("of",)),
    "ccld_job_plan_recomputed_ratio": ("The largest share of layers that a rank recomputes in a step.", ("of",)),
}


def plan_samples(sheet: PlanSheet) -> Iterator[Sample]:
    """Yield two samples for each plan metric: the mean over all ranks, and the mean of each step's highest rank."""
    measured = (sheet.plans["step"] >= 0) & np.isfinite(sheet.plans["measured_s"])
    ranks = measured.sum(axis=0)
    # Agents report in turn, so the newest steps lack some ranks.
    steps = np.flatnonzero(ranks == max(ranks.max(), 1))[:_STEPS_AVERAGED]
    if not len(steps):
        return
    plans, measured = sheet.plans.take(steps, axis=1), measured[:, steps]
    recomputed = np.minimum(plans["recomputed_layers"] / np.maximum(plans["layers"], 1), 1)
    figures = plans["planned_s"], plans["measured_s"], plans["parallel_size"], plans["passes"], recomputed
    for name, values in zip(PLAN_FAMILIES, figures, strict=True):
        yield name, ("mean",), float(values[measured].mean())
        yield name, ("highest",), float(np.where(measured, values, 0).max(axis=0).mean())
