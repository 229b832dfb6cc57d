"""A Data-Centric Parallel trainer: it chooses each batch's parallel size, accumulation and recomputation."""

from ._errors import TrainerError
from ._planning.plan import Placement, Plan
from ._runtime.attention import attention
from ._runtime.per_sample import cross_attention, spread
from ._training.batch import Batch
from ._training.run import Run, prepare
from ._training.step import Step

__all__ = [
    "Batch",
    "Placement",
    "Plan",
    "Run",
    "Step",
    "TrainerError",
    "attention",
    "cross_attention",
    "prepare",
    "spread",
]
