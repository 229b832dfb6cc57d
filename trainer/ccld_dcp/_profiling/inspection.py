"""Finds the model's attention masks, and refuses a model whose result depends on how samples are packed and split.

Such a model would train on wrong gradients with no error.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._data.samples import shrunk
from .._errors import TrainerError
from .._planning.costs import Mask
from .._runtime.calls import Calls
from .comparison import check_packed_and_cut, checked_samples
from .dry_run import DryRun
from .tokenwise import Tokenwise, by_token

# The test sample has one of these lengths. They are prime, so that no other dimension is mistaken for the tokens'.
_TOKENS = (13, 17, 23, 31)


@dataclass(frozen=True)
class Anatomy:
    """What the checks learned about a model's attention."""

    heads: int
    masks: tuple[Mask, ...]
    saved_bytes: int  # saved for backward by one small pass; it changes with the model's code and precision


def inspect(dry_run: DryRun, longest: tuple[int, ...]) -> Anatomy:
    """Check that the model can be trained exactly, and describe its attention. Also sort its blocks in run order."""
    try:
        with torch.compiler.set_stance("force_eager"):  # or each of these passes would be compiled anew
            anatomy, in_16_bits = _check_tokens_apart(dry_run, longest)
            _sort_blocks(dry_run)
            check_packed_and_cut(dry_run, in_16_bits or dry_run.model.replicas.reduces_in_16_bits)
    except (TrainerError, torch.OutOfMemoryError, torch.distributed.DistError):
        raise
    except Exception as error:
        raise TrainerError(
            f"The model fails on a few short samples, packed into one row and cut: {type(error).__name__}: {error}"
        ) from error
    return anatomy


def _check_tokens_apart(dry_run: DryRun, longest: tuple[int, ...]) -> tuple[Anatomy, bool]:
    """Follow one token's gradient back to its embedding. It must reach no other token, and rounding cannot hide that.

    Also return whether the model computes in 16 bits.
    """
    taken = {extent for field in dry_run.examples.template.whole.values() for extent in field.shape}
    wanted = min(_TOKENS, key=lambda tokens: tokens in taken)
    shard = dry_run.shard([shrunk(longest, min(wanted, dry_run.max_tokens))])
    model, tokenwise, tokens = dry_run.model, Tokenwise(), shard.counts[0]
    first: list[nn.Module] = []  # the first block that gets hidden states
    outputs: dict[bool, torch.Tensor] = {}  # the last output of a block (True), and of any other module (False)
    saved: list[int] = []
    sizes: list[int] = []  # of one saved number
    nudge = torch.zeros(tokens, device=model.world.device, requires_grad=True)

    def nudging(states: torch.Tensor) -> torch.Tensor:
        change = nudge[:, None] * torch.randn(tokens, states.shape[-1], device=states.device)
        return states + change.to(states.dtype).view(states.shape)

    def entering(block: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = (*arguments, *keywords.values())
        states = next((each for each in given if torch.is_tensor(each) and by_token(each, tokens) is not None), None)
        if states is None or tokens in taken or first not in ([], [block]):
            return None
        first[:] = [block]
        nudged = nudging(states)
        return (
            tuple(nudged if each is states else each for each in arguments),
            {name: nudged if each is states else each for name, each in keywords.items()},
        )

    def leaving(module: nn.Module, arguments: Any, output: Any) -> Any:
        if (states := by_token(output, tokens)) is None:
            return None
        outputs[module in model.candidates] = states
        embedded = not first and tokens not in taken and torch.is_tensor(output) and output.shape[:2] == (1, tokens)
        return nudging(output) if embedded and next(module.children(), None) is None else None

    def saving(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor.numel() * tensor.element_size())
        if tensor.is_floating_point():
            sizes.append(tensor.element_size())
        return tensor

    # Keep the hooks during the backward pass, because a model may recompute its own blocks there.
    with model.running(shard, False, tokenwise) as current, contextlib.ExitStack() as hooks:
        for block in model.candidates:
            hooks.enter_context(block.register_forward_pre_hook(entering, with_kwargs=True))
        for module in model.module.modules():
            hooks.enter_context(module.register_forward_hook(leaving))
        inputs, calls = model.inputs(shard), Calls(model.module)
        with torch.autograd.graph.saved_tensors_hooks(saving, lambda tensor: tensor), calls.watching(inputs):
            loss = model.loss(inputs)
            model.trains_on_own_loss = calls.returned(loss)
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
    queries = tokenwise.queries.values()
    anatomy = Anatomy(min(query.shape[1] for query in queries), tuple(tokenwise.queries), sum(saved))
    return anatomy, min([*sizes, *(query.itemsize for query in queries)]) < 4


def _sort_blocks(dry_run: DryRun) -> None:
    """Add the blocks that a pass with every kind of sample runs, in that order. Earlier plans keep their meaning."""
    model, samples = dry_run.model, checked_samples(dry_run)
    shard = dry_run.examples.shard([sample.grid for sample in samples], dict(enumerate(samples)))
    order: list[nn.Module] = []
    with torch.no_grad(), model.running(shard, False, Tokenwise()), contextlib.ExitStack() as hooks:
        for block in model.candidates:
            hooks.enter_context(block.register_forward_pre_hook(lambda block, _: order.append(block)))
        model.loss(model.inputs(shard, copy=True))
    model.blocks = list(dict.fromkeys([*model.blocks, *order]))
