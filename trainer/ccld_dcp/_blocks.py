"""Finds a model's layers, and recomputes the first few of them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ccld_dcp._overrides import overridden


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of composite modules. Embeddings and heads of plain layers are none."""
    children = list(module.children())
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and all(map(_is_composite, children)):
        lists = (nn.ModuleList, nn.ModuleDict)  # which have no forward
        return [block for child in children for block in (find_blocks(child) if isinstance(child, lists) else [child])]
    return [block for child in children for block in find_blocks(child)]


def _is_composite(module: nn.Module) -> bool:
    return any(next(child.parameters(), None) is not None for child in module.children())


@contextlib.contextmanager
def recomputing(blocks: Sequence[nn.Module], count: int) -> Iterator[None]:
    """It is `forward` that is repeated, not the call, so that hooks such as FSDP's run once."""
    with contextlib.ExitStack() as changes:
        for place, block in enumerate(blocks):
            if getattr(block, "gradient_checkpointing", False):  # transformers' switch, for all layers or none
                changes.enter_context(overridden(block, "gradient_checkpointing", False))
            if place < count:
                changes.enter_context(overridden(block, "forward", functools.partial(_recomputed, block.forward)))
        yield


def _recomputed(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    # checkpoint learns from its positional tensors which device's random state to replay.
    tensors = [value for value in (*arguments, *keywords.values()) if isinstance(value, torch.Tensor)]
    return checkpoint(lambda *_: forward(*arguments, **keywords), *tensors, use_reentrant=False)
