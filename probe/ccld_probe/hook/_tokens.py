"""Counts the tokens that uneven all-to-alls dispatch to this rank, which show whether its experts are hot."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

from . import _library

# What the latest dispatches received from each rank, and sent to each. Layers may overlap, so one is not enough.
_latest: deque[tuple[list[int], list[int]]] = deque(maxlen=8)


def note_all_to_all(arguments: tuple[Any, ...]) -> None:
    outputs, inputs = arguments[:2]
    if isinstance(outputs, list):
        received, sent = [one.numel() for one in outputs], [one.numel() for one in inputs]
        outputs = outputs[0] if outputs else None
    else:
        received, sent = arguments[3:5]
    if len({*received, *sent}) < 2 or outputs.dtype in (torch.int32, torch.int64):
        return  # it is even, or carries counts or indices
    if received != sent and (sent, received) in _latest:
        return  # it is the combine, which sends each token back
    _latest.append((received, sent))
    _library.dispatched(sum(received))
