"""A Data-Centric Parallel trainer: it chooses each batch's parallel size, accumulation and recomputation."""

import importlib
from typing import Any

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


def __getattr__(name: str) -> Any:
    """Import `hf`, and with it transformers, only for those who ask for it."""
    if name != "hf":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".hf", __name__)
