"""Transformers' `Trainer` and TRL's `SFTTrainer`, with steps that are sized in tokens and planned over all ranks."""

from typing import TYPE_CHECKING, Any

from ._trainer import Trainer

if TYPE_CHECKING:
    from ._sft import SFTTrainer as SFTTrainer

__all__ = ["Trainer"]


def __getattr__(name: str) -> Any:
    """Import TRL only for those who ask for `SFTTrainer`."""
    if name != "SFTTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._sft import SFTTrainer

    return SFTTrainer
