"""Data-Centric Parallel: each batch chooses its parallel size, accumulation and recomputation."""

from ccld_dcp._attention import attention
from ccld_dcp._errors import TrainerError
from ccld_dcp._plan import Placement, Plan
from ccld_dcp._run import Run, prepare
from ccld_dcp._step import Batch, Step

__all__ = ["Batch", "Placement", "Plan", "Run", "Step", "TrainerError", "attention", "prepare"]
