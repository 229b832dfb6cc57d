"""Passes over made-up samples, which leave no trace in the model. All ranks run the same ones."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ccld_dcp import _meters, _randomness, _shards
from ccld_dcp._model import Model
from ccld_dcp._replicas import local_part
from ccld_dcp._samples import Sample
from ccld_dcp._shards import Shard
from ccld_dcp._stopwatch import Stopwatch

Pack = Sequence[tuple[int, ...]]  # the grids of one pass's samples
_OPEN_GATE = 0.02  # a usual size for new weights


@dataclass(frozen=True)
class Rehearsal:
    model: Model
    template: Sample
    most_tokens: int  # in any pass on a rank

    def shard(self, pack: Pack, size: int = 1, recomputed: int = 0) -> Shard:
        """A rank that is in no group of this size runs a filler, since FSDP needs it."""
        world = self.model.world
        if size > 1 and not world.group(size):
            return _shards.filler(self.template, self.most_tokens)
        return _shards.made_up(self.template, pack, size, world.rank % size, recomputed)

    def time(self, shard: Shard) -> tuple[float, float]:
        """The seconds of computing, and of exchanging and waiting."""
        inputs = self.model.inputs(shard)
        self.model.world.sum(torch.zeros(1)).item()  # all start together, on an idle device
        whole = Stopwatch(self.model.world.device)
        with self.model.running(shard, last=False) as current:
            current.backward(self.model.loss(inputs), 1.0)
        whole.stop()
        computing = current.stopwatch.seconds()
        return computing, max(0.0, whole.seconds() - computing)

    def weigh(self, shard: Shard) -> tuple[int, list[int]]:
        """The bytes at the pass's peak, and those that each block leaves behind in the forward pass."""
        kept = dict.fromkeys(self.model.blocks, 0)

        def note(block: nn.Module, sign: int) -> None:
            kept[block] += sign * meter.current

        with _meters.metered(self.model.world.device) as meter, self.model.running(shard, last=False) as current:
            with contextlib.ExitStack() as hooks:
                for block in kept:
                    hooks.enter_context(block.register_forward_pre_hook(lambda block, _: note(block, -1)))
                    hooks.enter_context(block.register_forward_hook(lambda block, *_: note(block, 1), prepend=True))
                loss = self.model.loss(self.model.inputs(shard))
            current.backward(loss, 1.0)
            return meter.peak, list(kept.values())


@contextlib.contextmanager
def rehearsing(model: Model, template: Sample, most_tokens: int) -> Iterator[Rehearsal]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _randomness.kept(model.world.device),
        _buffers_kept(model.module),
        _gradients_aside(model.module, copied=model.replicas.remembers_passes),
        _gates_open(model.module),
        model.replicas.step(),
    ):
        yield Rehearsal(model, template, most_tokens)
        if model.replicas.remembers_passes:
            filler = _shards.filler(template, most_tokens)
            with model.running(filler, last=True) as current:
                current.backward(model.loss(model.inputs(filler)), 0.0)


@contextlib.contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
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
    """They need copying where a reduction may write to them, as views of DDP's buckets."""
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
def _gates_open(model: nn.Module) -> Iterator[None]:
    """Weights that start at zero would hide what the layers behind them do once training has begun."""
    parts = (local_part(parameter) for parameter in model.parameters() if parameter.requires_grad)
    zeros = [part.data for part in parts if not part.any()]
    try:
        for part in zeros:
            part.copy_(_OPEN_GATE * torch.arange(1, 1 + part.numel(), device=part.device).sin().view(part.shape))
        yield
    finally:
        for part in zeros:
            part.zero_()
