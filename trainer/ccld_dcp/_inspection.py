"""Learns how the model attends, and refuses one whose result would depend on how samples are packed and cut.

Such a model would train with no error, on wrong gradients. Here attention is replaced by something that looks at one
token at a time. Then nothing at all may connect one token to another.
"""

import contextlib
import dataclasses
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ccld_dcp import _randomness, _shards
from ccld_dcp._costs import Mask
from ccld_dcp._errors import TrainerError
from ccld_dcp._rehearsal import Rehearsal
from ccld_dcp._shards import Shard

# Few, so that one label more or less shows in the loss. Prime, so that no other dimension is taken for the tokens'.
_TOKENS = 13
# Above bfloat16's rounding, and below one label in 13.
_LOSS_TOLERANCE = 0.03
# Above the rounding of 16-bit numbers, of a GPU's TF32, and of float32.
_QUERY_TOLERANCE_16, _QUERY_TOLERANCE_GPU, _QUERY_TOLERANCE = 0.05, 3e-3, 1e-4
# A noisy loss is compared with those of so many parts. A sum's add up to 1 times the whole, and a mean's to 6 times.
_NOISY_PARTS, _NOISY_TOLERANCE = 6, 3


@dataclass(frozen=True)
class Anatomy:
    heads: int
    masks: tuple[Mask, ...]
    saved_bytes: int  # by one small pass: it changes with the model's code, and with its precision


class _Seen(NamedTuple):
    loss: float
    queries: dict[Mask, torch.Tensor]


class _Tokenwise:
    """Stands in for attention, and keeps the first query under each mask."""

    def __init__(self) -> None:
        self.queries: dict[Mask, torch.Tensor] = {}

    def __call__(self, mask: Mask, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        self.queries.setdefault(mask, query.detach())
        sharing = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
        return value * torch.sigmoid((query * key).mean(-1, keepdim=True)).to(value.dtype)


def inspect(rehearsal: Rehearsal, longest: tuple[int, ...]) -> Anatomy:
    """It also puts the model's blocks in the order in which they run."""
    grid = _shards.shrunk(longest, min(_TOKENS, rehearsal.most_tokens))
    whole = rehearsal.shard([grid])
    anatomy = _check_tokens_apart(rehearsal, whole)
    generators = _randomness.generators(rehearsal.model.world.device)
    before = [generator.get_state() for generator in generators]
    with _evaluating(rehearsal.model.module):
        seen = _forward(rehearsal, whole)
        if all(torch.equal(state, each.get_state()) for state, each in zip(before, generators, strict=True)):
            _check_positions(rehearsal, whole, seen)
            _check_halves_add_up(rehearsal, whole, seen)
        else:
            _check_noisy_loss(rehearsal, whole)
    return anatomy


def _check_tokens_apart(rehearsal: Rehearsal, shard: Shard) -> Anatomy:
    model, tokenwise, tokens = rehearsal.model, _Tokenwise(), shard.counts[0]
    order: list[nn.Module] = []
    outputs: dict[bool, torch.Tensor] = {}  # the last of a block, and of any other module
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

    # The hooks stay for the backward pass, in which a model may recompute its blocks by itself.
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
    """Hidden states with a row for each token, if that is what they are."""
    if isinstance(states, torch.Tensor) and states.is_floating_point() and states.shape[:-1].numel() == tokens:
        return states.reshape(tokens, -1)
    return None


def _check_positions(rehearsal: Rehearsal, whole: Shard, seen: _Seen) -> None:
    if rehearsal.model.hugging_face.causal_lm:
        fields = {name: field for name, field in whole.fields.items() if name != "position_ids"}
        if _differ(seen.queries, _forward(rehearsal, dataclasses.replace(whole, fields=fields)).queries):
            raise TrainerError("The model's positions do not count from 0, as the trainer's position_ids do.")


def _check_halves_add_up(rehearsal: Rehearsal, whole: Shard, seen: _Seen) -> None:
    if whole.counts[0] < 2:
        return
    loss, queries = seen
    (first, early), (second, late) = _parts(rehearsal, whole, 2)
    if _differ(queries, {mask: torch.cat([early[mask], late[mask]]) for mask in queries}):
        raise TrainerError(
            "The model's queries change when a sample is cut in two. Take each token's position from "
            "position_ids, and mix no tokens outside dcp.attention."
        )
    if abs(first + second - loss) > _LOSS_TOLERANCE * max(abs(loss), abs(first) + abs(second)):
        raise TrainerError(
            f"The model's loss is {loss:.4g} for a sample, but {first:.4g} + {second:.4g} for its halves. Make it "
            "a sum over tokens, not a mean, and shift labels in the data set, not in the model."
        )


def _check_noisy_loss(rehearsal: Rehearsal, whole: Shard) -> None:
    """The model draws noise even when evaluating, so that no two passes compare closely."""
    if whole.counts[0] >= _NOISY_PARTS:
        loss = statistics.median(abs(_forward(rehearsal, whole).loss) for _ in range(_NOISY_PARTS))
        part = statistics.median(abs(seen.loss) for seen in _parts(rehearsal, whole, _NOISY_PARTS))
        if part * _NOISY_PARTS > _NOISY_TOLERANCE * loss:
            raise TrainerError("The model's loss does not grow with the tokens. Make it a sum over tokens, not a mean.")


def _differ(queries: dict[Mask, torch.Tensor], others: dict[Mask, torch.Tensor]) -> bool:
    return any(
        torch.dist(query.float(), others[mask].float()) > _tolerance(query) * query.float().norm()
        for mask, query in queries.items()
    )


def _tolerance(query: torch.Tensor) -> float:
    if query.itemsize < 4:
        return _QUERY_TOLERANCE_16
    return _QUERY_TOLERANCE_GPU if query.is_cuda else _QUERY_TOLERANCE


def _parts(rehearsal: Rehearsal, whole: Shard, count: int) -> list[_Seen]:
    return [_forward(rehearsal, _shards.made_up(rehearsal.template, whole.grids, count, at)) for at in range(count)]


def _forward(rehearsal: Rehearsal, shard: Shard) -> _Seen:
    model, tokenwise = rehearsal.model, _Tokenwise()
    alone = dataclasses.replace(shard, size=1, member=0)
    with torch.no_grad(), model.running(alone, last=False) as current:
        current.scope.substitute, current.scope.tokens = tokenwise, shard.counts[shard.member]
        return _Seen(float(model.loss(model.inputs(shard))), tokenwise.queries)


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
