"""`Batch`, one pass as the loop sees it, and the copying of its inputs to the device."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._data.shards import Shard
from .._errors import TrainerError
from .._runtime.model import Model

# Takes the loss to train on, and the same without the samples' weights.
Backward = Callable[[torch.Tensor, torch.Tensor], None]


class Batch:
    """One forward and backward pass on this rank. `inputs` are the model's keyword arguments, on its device.

    The row holds tokens of the samples `sample_ids`. Those of number `n` are from `bounds[n]` up to `bounds[n + 1]`.
    The first and the last sample may continue on other ranks. A filler has no samples.
    """

    def __init__(self, inputs: dict[str, Any], shard: Shard, backward: Backward) -> None:
        self.inputs, self._shard = inputs, shard
        self._backward: Backward | None = backward

    @property
    def sample_ids(self) -> list[int]:
        return list(self._shard.sample_ids)

    @property
    def bounds(self) -> list[int]:
        return [0, *itertools.accumulate([] if self._shard.filler else self._shard.pieces)]

    def backward(self, loss: torch.Tensor, weights: Sequence[float] | torch.Tensor | None = None) -> None:
        """Run the backward pass of `loss`, a sum over this batch's labels, scaled to give the step's mean gradient.

        With `weights`, one for each of `sample_ids`, `loss` has a number for each token.
        Under `torch.no_grad()`, only add the loss to `step.loss`.
        """
        if not self._backward:
            raise TrainerError("Call batch.backward once for each batch, before the next. Add several losses up first.")
        numbers = 1 if weights is None else sum(self._shard.pieces)
        fitting = isinstance(loss, torch.Tensor) and loss.numel() == numbers
        if not fitting or (torch.is_grad_enabled() and not loss.requires_grad):
            shape = "one number" if weights is None else f"a number for each of the batch's {numbers} tokens"
            raise TrainerError(f"batch.backward takes the loss: a tensor of {shape}, computed with gradients on.")
        weighted = loss if weights is None else (loss.flatten().float() * self._by_token(weights, loss)).sum()
        backward, self._backward = self._backward, None
        backward(weighted, loss)

    def _by_token(self, weights: Sequence[float] | torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        values = torch.as_tensor(weights, dtype=torch.float32, device=like.device)
        if values.shape != (len(self.sample_ids),):
            raise TrainerError(f"weights has the shape {list(values.shape)}, for {len(self.sample_ids)} sample_ids.")
        if self._shard.filler:
            return values.new_zeros(())
        pieces = torch.tensor(self._shard.pieces, device=like.device)
        return values.repeat_interleave(pieces, output_size=like.numel())


class Prefetcher:
    """Copies each batch to the GPU while the previous one computes. The first copy overlaps with the previous step."""

    def __init__(self, model: Model, shards: Sequence[Shard]) -> None:
        self._model, self._shards = model, shards
        self._next = self._start(0)

    def take(self, place: int) -> dict[str, Any]:
        """Return the inputs of batch number `place`, and start to copy the next. Batches must be taken in order."""
        inputs = self._next
        if copying := self._model.copy_stream:
            computing = torch.cuda.current_stream(copying.device)
            computing.wait_stream(copying)
            for tensor in filter(torch.is_tensor, inputs.values()):
                tensor.record_stream(computing)  # otherwise the next copy could reuse its memory too early
        self._next = self._start(place + 1)
        return inputs

    def _start(self, place: int) -> dict[str, Any]:
        if place == len(self._shards):
            return {}
        if not self._model.copy_stream:
            return self._model.inputs(self._shards[place])
        with torch.cuda.stream(self._model.copy_stream):
            return self._model.inputs(self._shards[place].pin_memory())
