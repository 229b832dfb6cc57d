"""A Data-Centric Parallel trainer: it chooses each batch's parallel size, accumulation and recomputation."""

from ._errors import TrainerError
from ._planning.plan import Placement, Plan
from ._runtime.attention import attention
from ._training.run import Run, prepare
from ._training.step import Batch, Step

__all__ = ["Batch", "Placement", "Plan", "Run", "Step", "TrainerError", "attention", "prepare"]
