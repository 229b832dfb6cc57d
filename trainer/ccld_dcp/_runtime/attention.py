"""`dcp.attention`: self-attention over samples that are packed into one row, and may be split across ranks."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from .._data.shards import cut, spans
from .._errors import TrainerError, check_count
from .._planning.costs import Mask
from .exchange import Members, to_heads, to_tokens
from .flash_attention import Lines, attend_lines, has_kernel
from .packed_attention import attend_packed

# A replacement for attention. Its arguments are a mask, then the query, key and value as (tokens, heads, width).
Substitute = Callable[[Mask, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass
class Scope:
    """What `dcp.attention` needs to know about the current forward and backward pass, and what it records there."""

    grids: Sequence[tuple[int, ...]]
    tokens: int  # on this rank
    members: Members | None = None
    substitute: Substitute | None = None  # runs instead of attention while the model is being checked
    pieces: list[int] = field(default_factory=list)  # the tokens that this rank holds of each of its samples
    in_16_bits: bool = False  # as attention last ran
    awaits_backward: bool = False
    ddp: torch.nn.Module | None = None  # the DDP wrapper that the forward pass went through
    lines: dict[int | None, Lines] = field(default_factory=dict)  # by axis


# Global and not thread-local, because on a GPU, autograd recomputes layers on its own threads.
_scope: Scope | None = None


def current_scope() -> Scope | None:
    return _scope


@contextlib.contextmanager
def within(scope: Scope) -> Iterator[None]:
    global _scope
    _scope = scope
    try:
        yield
    finally:
        _scope = None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    axis: int | None = None,
    grid: Sequence[int] | None = None,
) -> torch.Tensor:
    """Compute self-attention on (batch, heads, tokens, width), in place of `scaled_dot_product_attention`.

    A token attends only within its own sample. With a `window`, it attends to tokens less than that distance away. With
    an `axis`, it attends only along that axis of the sample's grid. Outside a trainer's batch, each row is one sample,
    and an `axis` needs the samples' `grid`.
    """
    if not query.ndim == key.ndim == value.ndim == 4 or not query.shape[2] == key.shape[2] == value.shape[2]:
        shapes = [list(tensor.shape) for tensor in (query, key, value)]
        raise TrainerError(f"dcp.attention is self-attention over (batch, heads, tokens, width), and got {shapes}.")
    rows, heads, tokens, _ = query.shape
    if key.shape[1] != value.shape[1] or heads % key.shape[1] or (heads != key.shape[1] and not enable_gqa):
        raise TrainerError(
            f"dcp.attention got {heads} heads of queries, {key.shape[1]} of keys and {value.shape[1]} of values. "
            "Keys and values may have fewer with enable_gqa=True, if their number divides that of the queries."
        )
    scope = _scope or _outside_a_batch(rows, tokens, grid)
    if _scope and (rows, tokens) != (1, scope.tokens):
        raise TrainerError(
            f"dcp.attention got {rows} rows of {tokens} tokens, in a batch of one row of {scope.tokens}. "
            "Keep the tokens as they come, and pass axis= to attend along frames or within them."
        )
    axes = len(scope.grids[0])
    if axis is not None and not -axes <= axis < axes:
        raise TrainerError(f"dcp.attention has no axis {axis} in the grid {scope.grids[0]}. Give the samples a grid.")
    window = None if window is None else check_count("window", window)
    mask = Mask(bool(is_causal), window, None if axis is None else axis % axes)
    scope.awaits_backward |= torch.is_grad_enabled()
    scope.ddp = scope.ddp or torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()

    tensors = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    if torch.is_autocast_enabled(query.device.type):  # cast as the kernel would, but before the all-to-all
        tensors = [tensor.to(torch.get_autocast_dtype(query.device.type)) for tensor in tensors]
    scope.in_16_bits = tensors[2].itemsize < 4
    result = scope.substitute(mask, *tensors) if scope.substitute else _attend(scope, tensors, mask, dropout_p, scale)
    return torch.unflatten(result, 0, (rows, tokens)).transpose(1, 2)


def _outside_a_batch(rows: int, tokens: int, grid: Sequence[int] | None) -> Scope:
    extents = (tokens,) if grid is None else tuple(map(int, grid))
    if math.prod(extents) != tokens:
        raise TrainerError(f"dcp.attention got {tokens} tokens, which do not fill the grid {extents}.")
    return Scope([extents] * rows, rows * tokens)


def _attend(
    scope: Scope, tensors: Sequence[torch.Tensor], mask: Mask, dropout: float, scale: float | None
) -> torch.Tensor:
    members, heads = scope.members, tensors[0].shape[1]
    sharing = heads // tensors[1].shape[1]  # query heads for each key and value head
    own = range(heads)
    if members:
        queries = spans(cut(heads, len(members.counts)))
        keys = [range(span.start // sharing, -(-span.stop // sharing)) if span else range(0) for span in queries]
        tensors, own = to_heads(members, [queries, keys, keys], *tensors), queries[members.own]
    result = _attend_heads(scope, tensors, own, sharing, mask, dropout, scale) if own else tensors[2]
    return to_tokens(members, queries, result) if members else result


def _attend_heads(
    scope: Scope,
    tensors: Sequence[torch.Tensor],
    own: range,
    sharing: int,
    mask: Mask,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    """Attend over all of the pass's tokens, with the query heads `own`."""
    query, key, value = tensors
    # Outside a batch all rows are equally long, which is one call of PyTorch's own choice of kernel.
    flash = scope is _scope and has_kernel(query, value, dropout)
    evenly_shared = key.shape[1] == 1 or key.shape[1] * sharing == len(own)
    if sharing > 1 and not (flash and evenly_shared):
        # Repeat the heads here, because the kernels with built-in GQA support neither a mask nor float32.
        key, value = (
            tensor.repeat_interleave(sharing, 1).narrow(1, own.start % sharing, len(own)) for tensor in (key, value)
        )
    if not flash:
        return attend_packed((query, key, value), scope.grids, mask, dropout, scale)
    if mask.axis not in scope.lines:
        scope.lines[mask.axis] = Lines(scope.grids, mask.axis, query.device)
    return attend_lines((query, key, value), scope.lines[mask.axis], mask, dropout, scale)
