"""The all-to-alls around attention, for ranks that share a pass.

A rank starts with some tokens and all heads. The first all-to-all gives it all tokens and some heads, and the second
reverses that. Tensors are (tokens, heads, width). Tokens and heads need not divide evenly, and a rank may get no head.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .stopwatch import Stopwatch

# The heads of one tensor that each rank of the group gets. Several ranks may get the same key and value head.
Shares = Sequence[range]


@dataclass(frozen=True)
class Members:
    """The group of ranks that share one pass."""

    group: dist.ProcessGroup
    own: int  # this rank's index in the group
    counts: list[int]  # the tokens on each rank of the group
    stopwatch: Stopwatch


def to_heads(members: Members, shares: Sequence[Shares], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(_Exchange.apply(members, shares, True, *tensors))  # type: ignore[no-untyped-call]


def to_tokens(members: Members, shares: Shares, tensor: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = _Exchange.apply(members, [shares], False, tensor)[0]  # type: ignore[no-untyped-call]
    return result


class _Exchange(torch.autograd.Function):
    """An all-to-all between the token split and the head split. Its backward pass is the opposite all-to-all."""

    @staticmethod
    def forward(ctx: Any, members: Members, shares: Sequence[Shares], outwards: bool, *tensors: torch.Tensor) -> Any:
        ctx.route = members, shares, outwards
        # Recomputation starts when a saved tensor is first needed, and stops at the last tensor that was saved. A rank
        # with no head saves fewer tensors. Without this empty one, it might repeat different all-to-alls than its
        # peers.
        ctx.save_for_backward(tensors[0].new_empty(0))
        return (_scatter if outwards else _gather)(members, shares, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        _ = ctx.saved_tensors
        members, shares, outwards = ctx.route
        return None, None, None, *(_gather if outwards else _scatter)(members, shares, gradients)


def _scatter(members: Members, shares: Sequence[Shares], tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    held, total = members.counts[members.own], sum(members.counts)
    own_tokens, own_heads = _sizes(members, shares, tensors)
    sent = tensors[0].new_empty(sum(own_tokens))
    for member, block in enumerate(sent.split(own_tokens)):
        for slot, tensor, heads in zip(_slots(block, held, member, shares, tensors), tensors, shares, strict=True):
            slot.copy_(tensor.narrow(1, heads[member].start, len(heads[member])))
    received = _all_to_all(members, sent, own_tokens, own_heads)
    return tuple(_slots(received, total, members.own, shares, tensors))


def _gather(members: Members, shares: Sequence[Shares], tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    held = members.counts[members.own]
    own_tokens, own_heads = _sizes(members, shares, tensors)
    sent = torch.cat([tensor.flatten(1) for tensor in tensors], dim=1).flatten()
    received = _all_to_all(members, sent, own_heads, own_tokens)
    wholes = tuple(
        sent.new_zeros(held, max(share.stop for share in heads), tensor.shape[2])
        for tensor, heads in zip(tensors, shares, strict=True)
    )
    for member, block in enumerate(received.split(own_tokens)):
        for slot, whole, heads in zip(_slots(block, held, member, shares, tensors), wholes, shares, strict=True):
            whole.narrow(1, heads[member].start, len(heads[member])).add_(slot)
    return wholes


def _sizes(members: Members, shares: Sequence[Shares], tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
    """Return how many elements this rank sends to each peer and receives from each, as it trades tokens for heads."""
    counts, own = members.counts, members.own
    widths = [
        sum(len(heads[member]) * tensor.shape[2] for tensor, heads in zip(tensors, shares, strict=True))
        for member in range(len(counts))
    ]
    return [counts[own] * width for width in widths], [count * widths[own] for count in counts]


def _slots(
    block: torch.Tensor, tokens: int, member: int, shares: Sequence[Shares], tensors: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Split one rank's flat all-to-all buffer into a view for each tensor. The buffer is ordered by token first."""
    shapes = [(len(heads[member]), tensor.shape[2]) for tensor, heads in zip(tensors, shares, strict=True)]
    widths = [heads * width for heads, width in shapes]
    parts = block.view(tokens, sum(widths)).split(widths, dim=1)
    return [part.view(tokens, *shape) for part, shape in zip(parts, shapes, strict=True)]


def _all_to_all(members: Members, sent: torch.Tensor, sending: list[int], receiving: list[int]) -> torch.Tensor:
    received = sent.new_empty(sum(receiving))
    with members.stopwatch.paused():
        dist.all_to_all_single(received, sent, receiving, sending, group=members.group)
    return received
