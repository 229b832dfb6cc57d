"""Finds a model's layers, and recomputes as many of them as a pass needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch.utils.checkpoint import checkpoint

from .overrides import overridden


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return a model's layers: the members of its outermost module lists whose members all have nested weights."""
    children = list(module.children())
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and all(map(_is_composite, children)):
        lists = (nn.ModuleList, nn.ModuleDict)  # these cannot be called, so look inside them
        return [block for child in children for block in (find_blocks(child) if isinstance(child, lists) else [child])]
    return [block for child in children for block in find_blocks(child)]


def _is_composite(module: nn.Module) -> bool:
    return any(next(child.parameters(), None) is not None for child in module.children())


@contextlib.contextmanager
def recomputing(blocks: Sequence[nn.Module], chosen: Sequence[nn.Module]) -> Iterator[None]:
    """Checkpoint the `chosen` blocks only. Only `forward` is repeated, so hooks such as FSDP's still run once."""
    with contextlib.ExitStack() as changes:
        for block in blocks:
            if getattr(block, "gradient_checkpointing", False):  # transformers' own switch is for all layers or none
                changes.enter_context(overridden(block, "gradient_checkpointing", False))
        for block in chosen:
            changes.enter_context(overridden(block, "forward", functools.partial(_recomputed, block.forward)))
        yield


def _recomputed(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    # checkpoint() uses its positional tensors to decide which device's random state to replay.
    tensors = filter(torch.is_tensor, (*arguments, *keywords.values()))
    return checkpoint(_called, functools.partial(forward, *arguments, **keywords), *tensors, use_reentrant=False)


def _called(forward: Callable[[], Any], *_: torch.Tensor) -> Any:
    return forward()


# A block that is compiled in place calls these. If they are not traced, it runs the same graphs, recomputed or not.
skip_code(_recomputed.__code__)
skip_code(_called.__code__)
