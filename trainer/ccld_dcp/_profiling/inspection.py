"""Finds the model's attention masks, and refuses a model whose result depends on how samples are packed and split.

Such a model would train on wrong gradients with no error. The checks replace attention by a function of one token at a
time. After that, any influence of one token on another is a reason to refuse the model.
"""

import contextlib
import dataclasses
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _randomness
from .._data.samples import shrunk
from .._data.shards import Shard
from .._errors import TrainerError
from .._planning.costs import Mask
from .dry_run import DryRun

# The test sample's length. It is short, so that one missing label shows in the loss. It is prime, so that no other
# dimension is mistaken for the token dimension.
_TOKENS = 13
# Larger than bfloat16's rounding error, and smaller than the effect of one label in 13.
_LOSS_TOLERANCE = 0.03
# Larger than the rounding errors of 16-bit numbers, of a GPU's TF32, and of float32.
_QUERY_TOLERANCE_16, _QUERY_TOLERANCE_GPU, _QUERY_TOLERANCE = 0.05, 3e-3, 1e-4
# A random loss is tested on 6 parts of the sample. Their losses add up to the whole's for a sum, or 6 times for a mean.
_NOISY_PARTS, _NOISY_TOLERANCE = 6, 3


@dataclass(frozen=True)
class Anatomy:
    """What the checks learned about a model's attention."""

    heads: int
    masks: tuple[Mask, ...]
    saved_bytes: int  # saved for backward by one small pass; it changes with the model's code and precision


class _Observed(NamedTuple):
    loss: float
    queries: dict[Mask, torch.Tensor]


class _Tokenwise:
    """A replacement for attention that never mixes tokens. It records the first query seen with each mask."""

    def __init__(self) -> None:
        self.queries: dict[Mask, torch.Tensor] = {}

    def __call__(self, mask: Mask, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        self.queries.setdefault(mask, query.detach())
        sharing = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
        return value * torch.sigmoid((query * key).mean(-1, keepdim=True)).to(value.dtype)


def inspect(dry_run: DryRun, longest: tuple[int, ...]) -> Anatomy:
    """Check that the model can be trained exactly, and describe its attention. Also sort its blocks in run order."""
    grid = shrunk(longest, min(_TOKENS, dry_run.max_tokens))
    whole = dry_run.shard([grid])
    anatomy = _check_tokens_apart(dry_run, whole)
    generators = _randomness.generators(dry_run.model.world.device)
    before = [generator.get_state() for generator in generators]
    with _evaluating(dry_run.model.module):
        seen = _forward(dry_run, whole)
        if all(torch.equal(state, each.get_state()) for state, each in zip(before, generators, strict=True)):
            _check_positions(dry_run, whole, seen)
            _check_halves_add_up(dry_run, whole, seen)
        else:
            _check_noisy_loss(dry_run, whole)
    return anatomy


def _check_tokens_apart(dry_run: DryRun, shard: Shard) -> Anatomy:
    model, tokenwise, tokens = dry_run.model, _Tokenwise(), shard.counts[0]
    order: list[nn.Module] = []
    outputs: dict[bool, torch.Tensor] = {}  # the last output of a block (True), and of any other module (False)
    saved: list[int] = []
    nudge = torch.zeros(tokens, device=model.world.device, requires_grad=True)

    def entering(block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        order.append(block)
        if block is not order[0] or not arguments or (states := _by_token(arguments[0], tokens)) is None:
            return None
        change = nudge[:, None] * torch.randn(states.shape, device=states.device)
        return arguments[0] + change.to(states.dtype).view(arguments[0].shape), *arguments[1:]

    def leaving(module: nn.Module, arguments: Any, output: Any) -> None:
        if (states := _by_token(output[0] if isinstance(output, tuple) and output else output, tokens)) is not None:
            outputs[module in model.blocks] = states

    def saving(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor.numel() * tensor.element_size())
        return tensor

    # Keep the hooks during the backward pass, because a model may recompute its own blocks there.
    with model.running(shard, last=False) as current, contextlib.ExitStack() as hooks:
        current.scope.substitute = tokenwise
        for block in model.blocks:
            hooks.enter_context(block.register_forward_pre_hook(entering))
        for module in model.module.modules():
            hooks.enter_context(module.register_forward_hook(leaving))
        with torch.autograd.graph.saved_tensors_hooks(saving, lambda tensor: tensor):
            loss = model.loss(model.inputs(shard))
        watched = sum(states[tokens // 2].float().square().sum() for states in outputs.values())
        current.backward(loss * 0 + watched, 1.0)

    if not tokenwise.queries:
        raise TrainerError(
            "The model never calls dcp.attention, so packed samples would see each other. Use it in place of "
            "scaled_dot_product_attention. A transformers model has to support AttentionInterface."
        )
    reached = [] if nudge.grad is None else nudge.grad.nan_to_num().nonzero().flatten().tolist()
    if set(reached) - {tokens // 2}:
        raise TrainerError(
            "The model's layers mix tokens outside dcp.attention: by a convolution, a recurrence, batch normalization "
            "or another attention. Packing or splitting samples would give wrong gradients."
        )
    model.blocks = list(dict.fromkeys(order))
    return Anatomy(min(query.shape[1] for query in tokenwise.queries.values()), tuple(tokenwise.queries), sum(saved))


def _by_token(states: Any, tokens: int) -> torch.Tensor | None:
    """Reshape hidden states to one row per token. Return None for a value that is not such hidden states."""
    if isinstance(states, torch.Tensor) and states.is_floating_point() and states.shape[:-1].numel() == tokens:
        return states.reshape(tokens, -1)
    return None


def _check_positions(dry_run: DryRun, whole: Shard, seen: _Observed) -> None:
    if dry_run.model.hugging_face.causal_lm:
        fields = {name: field for name, field in whole.fields.items() if name != "position_ids"}
        if _queries_differ(seen.queries, _forward(dry_run, dataclasses.replace(whole, fields=fields)).queries):
            raise TrainerError("The model's positions do not count from 0, as the trainer's position_ids do.")


def _check_halves_add_up(dry_run: DryRun, whole: Shard, seen: _Observed) -> None:
    if whole.counts[0] < 2:
        return
    loss, queries = seen
    (first, early), (second, late) = _parts(dry_run, whole, 2)
    if _queries_differ(queries, {mask: torch.cat([early[mask], late[mask]]) for mask in queries}):
        raise TrainerError(
            "The model's queries change when a sample is cut in two. Take each token's position from "
            "position_ids, and mix no tokens outside dcp.attention."
        )
    if abs(first + second - loss) > _LOSS_TOLERANCE * max(abs(loss), abs(first) + abs(second)):
        raise TrainerError(
            f"The model's loss is {loss:.4g} for a sample, but {first:.4g} + {second:.4g} for its halves. Make it "
            "a sum over tokens, not a mean, and shift labels in the data set, not in the model."
        )


def _check_noisy_loss(dry_run: DryRun, whole: Shard) -> None:
    """Check roughly that the loss is a sum over tokens, for a model that draws random numbers even in eval mode."""
    if whole.counts[0] >= _NOISY_PARTS:
        loss = statistics.median(abs(_forward(dry_run, whole).loss) for _ in range(_NOISY_PARTS))
        part = statistics.median(abs(seen.loss) for seen in _parts(dry_run, whole, _NOISY_PARTS))
        if part * _NOISY_PARTS > _NOISY_TOLERANCE * loss:
            raise TrainerError("The model's loss does not grow with the tokens. Make it a sum over tokens, not a mean.")


def _queries_differ(queries: dict[Mask, torch.Tensor], others: dict[Mask, torch.Tensor]) -> bool:
    return any(
        torch.dist(query.float(), others[mask].float()) > _tolerance(query) * query.float().norm()
        for mask, query in queries.items()
    )


def _tolerance(query: torch.Tensor) -> float:
    if query.itemsize < 4:
        return _QUERY_TOLERANCE_16
    return _QUERY_TOLERANCE_GPU if query.is_cuda else _QUERY_TOLERANCE


def _parts(dry_run: DryRun, whole: Shard, count: int) -> list[_Observed]:
    return [_forward(dry_run, dry_run.examples.synthetic(whole.grids, count, at)) for at in range(count)]


def _forward(dry_run: DryRun, shard: Shard) -> _Observed:
    model, tokenwise = dry_run.model, _Tokenwise()
    alone = dataclasses.replace(shard, size=1, member=0)
    with torch.no_grad(), model.running(alone, last=False) as current:
        current.scope.substitute, current.scope.tokens = tokenwise, shard.counts[shard.member]
        return _Observed(float(model.loss(model.inputs(shard))), tokenwise.queries)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
