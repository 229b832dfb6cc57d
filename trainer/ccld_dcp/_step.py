"""One optimizer step, and the batches that a rank runs in it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ccld_dcp import _randomness
from ccld_dcp._errors import TrainerError
from ccld_dcp._loading import Load
from ccld_dcp._model import Model, Pass
from ccld_dcp._reporting import Reporter
from ccld_dcp._stopwatch import Stopwatch
from ccld_dcp._transfers import Transfers

_DIGEST_BITS = 40  # so that the sum over any number of ranks fits in 64


class Batch:
    """One forward and backward pass on this rank. `inputs` are the model's keyword arguments, on its device."""

    def __init__(self, inputs: dict[str, Any], backward: Callable[[torch.Tensor], None]) -> None:
        self.inputs = inputs
        self._backward: Callable[[torch.Tensor], None] | None = backward

    def backward(self, loss: torch.Tensor) -> None:
        """Takes the loss summed over this batch's labels, and weighs it as a part of the step's mean.

        Under `torch.no_grad()` it only counts towards `step.loss`.
        """
        if not self._backward:
            raise TrainerError("Call batch.backward once for each batch, before the next. Add several losses up first.")
        if (
            not isinstance(loss, torch.Tensor)
            or loss.numel() != 1
            or (torch.is_grad_enabled() and not loss.requires_grad)
        ):
            raise TrainerError("batch.backward takes the loss: a tensor of one number, computed with gradients on.")
        backward, self._backward = self._backward, None
        backward(loss)


class Step:
    """Every rank iterates over it, to the end. Then the gradients are whole, and the optimizer can step.

    `sample_ids` lists its samples over all ranks, `plan` says where each runs, and `number` counts on across epochs.
    """

    def __init__(self, model: Model, load: Load, number: int, reporter: Reporter, done: Callable[[bool], None]) -> None:
        self.sample_ids, self.plan, self.number = load.sample_ids, load.plan, number
        self._model, self._load, self._reporter, self._done = model, load, reporter, done
        self._loss: torch.Tensor | None = None

    @property
    def loss(self) -> float:
        """The mean over the step's valid labels, on all ranks. Reading it waits for the device."""
        if self._loss is None or float(self._loss[1]):
            raise TrainerError("step.loss is known once all of the step's batches have had their backward.")
        return float(self._loss[0])

    def __len__(self) -> int:
        return len(self._load.shards)

    def __iter__(self) -> Iterator[Batch]:
        model, shards, world = self._model, self._load.shards, self._model.world
        transfers = Transfers(model, shards)
        labels = self._agree()
        if torch.is_grad_enabled():
            self._reporter.begin(self.number, self._load, len(model.blocks))
        tally = torch.zeros(2, dtype=torch.float64, device=world.device)  # the loss, and the batches that gave none
        trained: list[Stopwatch] = []

        def backward(current: Pass, weight: float, loss: torch.Tensor) -> None:
            tally[0].add_(loss.detach().reshape(()), alpha=weight)
            if loss.requires_grad:
                model.replicas.check_route(current.scope.ddp)
                current.backward(loss, weight * world.size)  # the reduction takes the ranks' mean, not their sum
                trained.append(current.stopwatch)

        with model.replicas.step(), model.hugging_face.guarding():
            for place, shard in enumerate(shards):
                inputs = transfers.take(place)
                with _randomness.kept(world.device), model.running(shard, last=place == len(shards) - 1) as current:
                    # Dropout differs from shard to shard, and is the same again in a resumed run.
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

    def _agree(self) -> int:
        """The step's valid labels. Ranks with different plans would pair the wrong exchanges, and notice nothing."""
        world, digest = self._model.world, self._load.plan_digest % 2**_DIGEST_BITS
        labels, digests = world.sum(torch.tensor([sum(shard.labels for shard in self._load.shards), digest])).tolist()
        if digests != digest * world.size:
            raise TrainerError(
                f"The ranks have different plans for step {self.number}. Give all the same data set, lengths, "
                "tokens_per_step, seed and epoch, and load the same state on each."
            )
        return max(1, int(labels))
