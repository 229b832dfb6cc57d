"""Dry runs: passes over synthetic samples that leave the model unchanged. All ranks must run the same passes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from .. import _randomness
from .._data.examples import Examples
from .._data.shards import Shard
from .._runtime.model import Model
from .._runtime.replicas import local_part
from .._runtime.stopwatch import Stopwatch
from . import memory

Pack = Sequence[tuple[int, ...]]  # the grids of one pass's samples
_FILL_SCALE = 0.02  # a typical magnitude for newly initialized weights


@dataclass(frozen=True)
class DryRun:
    model: Model
    examples: Examples
    max_tokens: int  # in any pass on a rank

    def shard(self, pack: Pack, size: int = 1, recomputed: int = 0) -> Shard:
        """Return this rank's part of a synthetic pass. A rank outside all groups gets a filler, since FSDP needs it."""
        world = self.model.world
        if size > 1 and not world.group(size):
            return self.examples.filler(self.max_tokens)
        return self.examples.synthetic(pack, size, world.rank % size, recomputed)

    def time(self, shard: Shard) -> tuple[float, float]:
        """Run a pass, and return its seconds of computing, and its seconds of communicating and waiting."""
        inputs = self.model.inputs(shard)
        self.model.world.sum(torch.zeros(1)).item()  # so that all ranks start together, on an idle device
        whole = Stopwatch(self.model.world.device)
        with self.model.running(shard, last=False) as current:
            current.backward(self.model.loss(inputs), 1.0)
        whole.stop()
        computing = current.stopwatch.seconds()
        return computing, max(0.0, whole.seconds() - computing)

    def held_bytes(self, shard: Shard) -> int:
        """Run a pass, and return the memory that it holds between its forward and its backward half."""
        with memory.metered(self.model.world.device) as meter, self.model.running(shard, last=False) as current:
            inputs = self.model.inputs(shard, copy=True)
            loss, held = self.model.loss(inputs), meter.current
            current.backward(loss, 1.0)
        return held

    def measure_memory(self, shard: Shard) -> tuple[int, list[int]]:
        """Run a pass, and return its peak memory and the memory that each block keeps for backward, in bytes."""
        kept = dict.fromkeys(self.model.blocks, 0)

        def note(block: nn.Module, sign: int) -> None:
            kept[block] += sign * meter.current

        with memory.metered(self.model.world.device) as meter, self.model.running(shard, last=False) as current:
            with contextlib.ExitStack() as hooks:
                for block in kept:
                    hooks.enter_context(block.register_forward_pre_hook(lambda block, _: note(block, -1)))
                    hooks.enter_context(block.register_forward_hook(lambda block, *_: note(block, 1), prepend=True))
                loss = self.model.loss(self.model.inputs(shard))
            current.backward(loss, 1.0)
            return meter.peak, list(kept.values())


@contextlib.contextmanager
def dry_running(model: Model, examples: Examples, max_tokens: int) -> Iterator[DryRun]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _randomness.preserved(model.world.device),
        buffers_kept(model.module),
        _gradients_aside(model.module, copied=model.replicas.remembers_passes),
        _zero_weights_filled(model.module),
        model.replicas.step(),
    ):
        yield DryRun(model, examples, max_tokens)
        if model.replicas.remembers_passes:
            filler = examples.filler(max_tokens)
            with model.running(filler, last=True) as current:
                current.backward(model.loss(model.inputs(filler)), 0.0)


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    owners = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
    values = [buffer.to("cpu", copy=True) for *_, buffer in owners]
    try:
        yield
    finally:
        for (module, name, buffer), value in zip(owners, values, strict=True):
            setattr(module, name, buffer)
            buffer.data.copy_(value)


@contextlib.contextmanager
def _gradients_aside(model: nn.Module, copied: bool) -> Iterator[None]:
    """Clear the gradients, and restore them afterwards. `copied` protects them if DDP may overwrite its buckets."""
    gradients = [
        (each, each.grad.clone() if copied and each.grad is not None else each.grad) for each in model.parameters()
    ]
    model.zero_grad()
    try:
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


@contextlib.contextmanager
def _zero_weights_filled(model: nn.Module) -> Iterator[None]:
    """Fill all-zero weights with small values for now. Zeros would hide how the layers behave once training starts."""
    parts = (local_part(parameter) for parameter in model.parameters() if parameter.requires_grad)
    zeros = [part.data for part in parts if not part.any()]
    try:
        for part in zeros:
            part.copy_(_FILL_SCALE * torch.arange(1, 1 + part.numel(), device=part.device).sin().view(part.shape))
        yield
    finally:
        for part in zeros:
            part.zero_()
