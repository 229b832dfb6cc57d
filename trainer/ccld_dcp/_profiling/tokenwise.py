"""A replacement for attention that never mixes tokens. With it, no token of a valid model has a bearing on another."""

from typing import Any

import torch

from .._planning.costs import Mask


class Tokenwise:
    """Stands in for attention, and records the first query seen with each mask."""

    def __init__(self) -> None:
        self.queries: dict[Mask, torch.Tensor] = {}

    def __call__(self, mask: Mask, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        self.queries.setdefault(mask, query.detach())
        sharing = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
        # Not the product of query and key, which a rotary embedding leaves the same at every position.
        gates = (query.tanh() + key.tanh()).repeat(1, 1, -(-value.shape[2] // query.shape[2]))
        return value * (1 + gates[..., : value.shape[2]] / 2).to(value.dtype)


def by_token(states: Any, tokens: int) -> torch.Tensor | None:
    """Reshape hidden states, or the first of a module's outputs, to a row per token. Return None for anything else."""
    states = states[0] if isinstance(states, tuple) and states else states
    if isinstance(states, torch.Tensor) and states.is_floating_point() and states.shape[:-1].numel() == tokens:
        return states.reshape(tokens, -1) if tokens in states.shape[:-1] else None
    return None
