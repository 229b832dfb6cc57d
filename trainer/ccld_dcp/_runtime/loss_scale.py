"""Recognises a loss that went through `GradScaler.scale`, so that the step can report it unscaled."""

import gc
import weakref
from typing import Any

import torch


class Scalers:
    def __init__(self) -> None:
        self._known: weakref.WeakSet[Any] | None = None

    def scale_of(self, loss: torch.Tensor) -> torch.Tensor | None:
        """Return the scale if `loss` is a product with a scaler's own tensor. Any other factor is part of the loss."""
        node: Any = loss.grad_fn
        if node is None or node.name() != "MulBackward0" or node.next_functions[1][0] is not None:
            return None
        if self._known is None:  # nothing else leads from the loop's loss to its scaler
            self._known = weakref.WeakSet(e for e in gc.get_objects() if issubclass(type(e), torch.amp.GradScaler))
        factor: torch.Tensor = node._saved_other
        scales = (getattr(scaler, "_scale", None) for scaler in self._known)
        return factor if any(each is not None and each.data_ptr() == factor.data_ptr() for each in scales) else None
