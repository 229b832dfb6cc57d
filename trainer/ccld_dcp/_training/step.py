"""`Step` and `Batch`: one optimizer step, and the forward and backward passes that this rank runs in it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import _randomness
from .._data.loading import LoadedStep
from .._data.shards import Shard
from .._errors import TrainerError
from .._runtime.model import Model, RunningPass
from .._runtime.stopwatch import Stopwatch
from .reporting import Reporter

_DIGEST_BITS = 40  # so that the sum over all ranks fits in 64 bits


class Batch:
    """One forward and backward pass on this rank. `inputs` are the model's keyword arguments, on its device."""

    def __init__(self, inputs: dict[str, Any], backward: Callable[[torch.Tensor], None]) -> None:
        self.inputs = inputs
        self._backward: Callable[[torch.Tensor], None] | None = backward

    def backward(self, loss: torch.Tensor) -> None:
        """Run the backward pass of `loss`, a sum over this batch's labels, scaled to give the step's mean gradient.

        Under `torch.no_grad()`, only add the loss to `step.loss`.
        """
        if not self._backward:
            raise TrainerError("Call batch.backward once for each batch, before the next. Add several losses up first.")
        scalar = isinstance(loss, torch.Tensor) and loss.numel() == 1
        if not scalar or (torch.is_grad_enabled() and not loss.requires_grad):
            raise TrainerError("batch.backward takes the loss: a tensor of one number, computed with gradients on.")
        backward, self._backward = self._backward, None
        backward(loss)


class Step:
    """One optimizer step, as an iterable of batches. The gradients are complete once every rank has run all of its own.

    `sample_ids` lists the samples of all ranks, `plan` says where each runs, and `number` counts steps across epochs.
    """

    def __init__(
        self, model: Model, load: LoadedStep, number: int, reporter: Reporter, done: Callable[[bool], None]
    ) -> None:
        self.sample_ids, self.plan, self.number = load.sample_ids, load.plan, number
        self._model, self._load, self._reporter, self._done = model, load, reporter, done
        self._loss: torch.Tensor | None = None

    @property
    def loss(self) -> float:
        """The mean loss over the valid labels of all ranks in this step. Reading it waits for the device."""
        if self._loss is None or float(self._loss[1]):
            raise TrainerError("step.loss is known once all of the step's batches have had their backward.")
        return float(self._loss[0])

    def __len__(self) -> int:
        return len(self._load.shards)

    def __iter__(self) -> Iterator[Batch]:
        model, shards, world = self._model, self._load.shards, self._model.world
        prefetcher = _Prefetcher(model, shards)
        labels = self._count_labels()
        if torch.is_grad_enabled():
            self._reporter.begin(self.number, self._load, len(model.blocks))
        tally = torch.zeros(2, dtype=torch.float64, device=world.device)  # the loss, and the batches with no loss
        trained: list[Stopwatch] = []

        def backward(current: RunningPass, weight: float, loss: torch.Tensor) -> None:
            tally[0].add_(loss.detach().reshape(()), alpha=weight)
            if loss.requires_grad:
                model.replicas.check_route(current.scope.ddp)
                current.backward(loss, weight * world.size)  # the reduction takes the ranks' mean, not their sum
                trained.append(current.stopwatch)

        with model.replicas.step(), model.hugging_face.guarding():
            for place, shard in enumerate(shards):
                inputs = prefetcher.take(place)
                with (
                    _randomness.preserved(world.device),
                    model.running(shard, last=place == len(shards) - 1) as current,
                ):
                    # Seed dropout so that it differs between passes and ranks, but repeats in a resumed run.
                    _randomness.reseed(self._load.plan_digest, world.rank, place, device=world.device)
                    batch = Batch(inputs, functools.partial(backward, current, 0.0 if shard.filler else 1 / labels))
                    yield batch
                if batch._backward:
                    batch._backward = None
                    tally[1].add_(1)
                if current.scope.awaits_backward or len(trained) not in (0, place + 1):
                    raise TrainerError(
                        "A batch did not go through batch.backward(loss), which scales and reduces its gradients. "
                        "Call that for every batch, or evaluate under torch.no_grad()."
                    )
        training = bool(trained) if shards else torch.is_grad_enabled()
        if training:
            self._reporter.end(trained)
        model.replicas.reduce()
        self._loss = world.sum(tally)
        self._done(training)

    def _count_labels(self) -> int:
        """Count all ranks' valid labels. Also check that their plans match, or all-to-alls would mix up data."""
        world, digest = self._model.world, self._load.plan_digest % 2**_DIGEST_BITS
        labels, digests = world.sum(torch.tensor([sum(shard.labels for shard in self._load.shards), digest])).tolist()
        if digests != digest * world.size:
            raise TrainerError(
                f"The ranks have different plans for step {self.number}. Give all the same data set, lengths, "
                "tokens_per_step, seed and epoch, and load the same state on each."
            )
        return max(1, int(labels))


class _Prefetcher:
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
