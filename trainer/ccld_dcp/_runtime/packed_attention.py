"""Attention within each packed sample on any device, in memory linear in its length. Each length takes its own call."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from .._planning.costs import Mask

# Queries per kernel call with a sliding window. Fewer leave the device idle, and more compute masked-out pairs.
_MIN_BLOCK, _MAX_BLOCK = 128, 1024
_ALIGNMENT = 16  # CUDA's kernels need aligned mask rows; PyTorch checks their stride, but not their start
MAX_SEQUENCES = 65_535  # the limit of one CUDA kernel call


def attend_packed(
    tensors: Sequence[torch.Tensor], grids: Sequence[tuple[int, ...]], mask: Mask, dropout: float, scale: float | None
) -> torch.Tensor:
    """Attend within each of several concatenated samples. Query, key, value and result are (tokens, heads, width)."""
    runs = [(len(list(alike)), *grid) for grid, alike in itertools.groupby(grids)]
    # Split once. With separate slices, the gradient of each slice would be as large as the whole tensor.
    pieces = zip(*(tensor[None].split([math.prod(run) for run in runs], 1) for tensor in tensors), strict=True)
    results = []
    for run, piece in zip(runs, pieces, strict=True):
        if mask.axis is None and run[0] == 1:  # the usual case in text, where the views below slow short samples
            query, key, value = (tensor.transpose(1, 2) for tensor in piece)
            results.append(_attend(query, key, value, mask, dropout, scale).transpose(1, 2))
            continue
        shape, along = ((run[0], math.prod(run[1:])), 1) if mask.axis is None else (run, mask.axis + 1)
        lines = [tensor.squeeze(0).unflatten(0, shape).movedim(along, -3) for tensor in piece]
        query, key, value = (line.flatten(0, -4).transpose(1, 2) for line in lines)
        result = _attend(query, key, value, mask, dropout, scale).transpose(1, 2)
        results.append(result.unflatten(0, lines[0].shape[:-3]).movedim(-3, along).flatten(0, -3)[None])
    # Copy even a lone result, so that a pass's memory does not depend on its samples' lengths, as the profile assumes.
    return torch.cat(results, 1).squeeze(0)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Mask, dropout: float, scale: float | None
) -> torch.Tensor:
    """Attend within equally long sequences, in blocks if needed. All tensors are (sequences, heads, length, width)."""
    if len(query) > MAX_SEQUENCES:
        parts = zip(*(tensor.split(MAX_SEQUENCES) for tensor in (query, key, value)), strict=True)
        return torch.cat([_attend(queries, keys, values, mask, dropout, scale) for queries, keys, values in parts])
    length = query.shape[2]
    reach = min(length, mask.window or length) - 1
    # The CPU has no fused kernel for these cases, and would store the weight of every (query, key) pair.
    unfused = query.device.type == "cpu" and (dropout > 0 or query.shape[3] != value.shape[3])
    if reach == length - 1 and not (unfused and length > _MIN_BLOCK):
        return scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=mask.causal, scale=scale)

    block = _MIN_BLOCK if unfused else min(max(_aligned(reach), _MIN_BLOCK), _MAX_BLOCK)
    behind, ahead = _aligned(reach), 0 if mask.causal else reach
    band = _band(min(block, length), reach, ahead, query)
    starts = range(0, length, block)
    seen = [range(max(0, start - behind), min(length, start + block + ahead)) for start in starts]
    kernel = functools.partial(scaled_dot_product_attention, dropout_p=dropout, scale=scale)
    if unfused:
        kernel = functools.partial(checkpoint, kernel, use_reentrant=False)
    near = (_Slices.apply(tensor, seen) for tensor in (key, value))  # type: ignore[no-untyped-call]
    blocks = zip(starts, seen, query.split(block, 2), *near, strict=True)
    results = [
        kernel(queries, keys, values, band[: queries.shape[2]].narrow(1, span.start - start + behind, len(span)))
        for start, span, queries, keys, values in blocks
    ]
    return torch.cat(results, dim=2)


def _band(rows: int, reach: int, ahead: int, like: torch.Tensor) -> torch.Tensor:
    """Return the additive window mask for a block of queries, against keys that start `_aligned(reach)` earlier."""
    behind = _aligned(reach)
    allowed = like.new_ones(rows, _aligned(behind + rows + ahead), dtype=torch.bool)
    return like.new_full(allowed.shape, -math.inf).masked_fill_(allowed.triu_(behind - reach).tril_(behind + ahead), 0)


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


class _Slices(torch.autograd.Function):
    """Takes overlapping slices of a sequence. The backward pass sums their gradients into a single tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, spans: list[range]) -> Any:
        ctx.shape, ctx.spans = tensor.shape, spans
        return tuple(tensor.narrow(2, span.start, len(span)) for span in spans)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        whole = gradients[0].new_zeros(ctx.shape)
        for span, gradient in zip(ctx.spans, gradients, strict=True):
            whole.narrow(2, span.start, len(span)).add_(gradient)
        return whole, None
