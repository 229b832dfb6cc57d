"""Small projections of gradients and weights, which tell how far apart two sets are without a copy of either."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from .._world import World
from .replicas import local_part

Sketch = list[torch.Tensor]  # a vector for each tensor


def wave(like: torch.Tensor, count: int, phase: int = 0) -> torch.Tensor:
    """Return `count` numbers between -1 and 1 that look random, and take nothing from a random generator."""
    return torch.arange(1 + phase, 1 + phase + count, dtype=torch.float64, device=like.device).pow(1.5).sin().float()


def sketch(tensors: Iterable[torch.Tensor]) -> Sketch:
    """Add up the rows of this rank's part of each tensor, with weights that keep distances about as they are."""
    vectors = []
    for tensor in tensors:
        part = local_part(tensor).to_dense()
        rows = part.flatten(0, -2) if part.ndim > 1 else part.reshape(1, part.numel())
        with torch.autocast(part.device.type, enabled=False):
            weights = wave(rows, len(rows)) / max(1, len(rows)) ** 0.5
            vectors.append(torch.mv(rows.T, weights.to(rows.dtype)).double())
    return vectors


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def of_gradients(model: nn.Module) -> Sketch:
    return sketch(torch.zeros_like(each) if each.grad is None else each.grad for each in trained(model))


def norms(world: World, vectors: Sequence[torch.Tensor], others: Sequence[torch.Tensor] = ()) -> torch.Tensor:
    """Return each vector's length, or its distance from the other, over all ranks. All ranks get the same."""
    apart = [one - other for one, other in zip(vectors, others, strict=True)] if others else vectors
    return world.sum(torch.stack([each.double().square().sum().to(world.device) for each in apart])).sqrt().cpu()
