"""`Step`: one optimizer step, and the forward and backward passes that this rank runs in it."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from .. import _randomness
from .._data.loading import LoadedStep
from .._data.shards import Shard
from .._errors import TrainerError
from .._runtime.model import Model, RunningPass
from .._runtime.stopwatch import Stopwatch
from . import audit
from .batch import Batch, Prefetcher
from .reporting import Reporter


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
        self._label_count: int | None = None

    @property
    def loss(self) -> float:
        """The mean loss over the valid labels of all ranks in this step. Reading it waits for the device."""
        if self._loss is None or float(self._loss[1]):
            raise TrainerError("step.loss is known once all of the step's batches have had their backward.")
        return float(self._loss[0])

    @property
    def label_count(self) -> int:
        """The number of valid labels of all ranks in this step, which `loss` is the mean over."""
        if self._label_count is None:
            raise TrainerError("step.label_count is known once the loop over the step's batches has begun.")
        return self._label_count

    def __len__(self) -> int:
        return len(self._load.shards)

    def __iter__(self) -> Iterator[Batch]:
        model, shards, world = self._model, self._load.shards, self._model.world
        audits, kinds = model.audits, frozenset[object]().union(*(shard.kinds for shard in shards if not shard.filler))
        prefetcher, modes = Prefetcher(model, shards), model.modes()
        due, switched = self._count_labels(audits.loop_is_due or not kinds <= audits.kinds, modes != audits.modes)
        if switched and torch.is_grad_enabled():  # such as by `model.train()` after `run.steps`
            audits.check_again()
            audits.modes = modes
        loop = audit.LoopAudit(model) if due and torch.is_grad_enabled() else None
        if torch.is_grad_enabled():
            self._reporter.begin(self.number, self._load, len(model.blocks))
        # The loss, the batches with no loss, the loss without weights, and the batches that were trained on.
        tally = torch.zeros(4, dtype=torch.float64, device=world.device)
        trained: list[Stopwatch] = []
        scales: list[torch.Tensor | None] = []

        def backward(current: RunningPass, shard: Shard, loss: torch.Tensor, unweighted: torch.Tensor) -> None:
            weight, scale = self._weight(shard), model.scalers.scale_of(unweighted)
            sums = torch.stack([loss.detach().sum(dtype=tally.dtype), unweighted.detach().sum(dtype=tally.dtype)])
            tally[::2].add_(sums if scale is None else sums / scale, alpha=weight)
            if loss.requires_grad:
                model.replicas.check_route(current.scope.ddp)
                if loop and weight:
                    loop.note(shard, unweighted, scale is not None, loss is not unweighted, current.scope.in_16_bits)
                current.backward(loss, weight * world.size)  # the reduction takes the ranks' mean, not their sum
                trained.append(current.stopwatch)
                scales.append(scale)

        with model.replicas.step(), model.hugging_face.guarding():
            for place, shard in enumerate(shards):
                inputs = prefetcher.take(place)
                inputs = model.inputs(shard, copy=True) if loop else inputs  # the audit may need the shard unchanged
                with self._running(place) as current, loop.calls.watching(inputs) if loop else contextlib.nullcontext():
                    batch = Batch(inputs, shard, functools.partial(backward, current, shard))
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
        tally[3].add_(len(trained))
        self._loss = world.sum(tally)
        # The tally says whether any rank trained. Only an audit waits for it.
        if (loop or audits.trained_steps < audit.AUDITED_STEPS) and self._loss[3]:
            audit.check_replicas(model)
            if loop:
                again = functools.partial(self._run_checked_loss, scales)
                audits.loop_is_due = not (self.label_count and loop.check(float(self._loss[2]), again))
                audits.kinds = audits.kinds.union(*world.gather(kinds))
            audits.trained_steps += 1
        elif audits.trained_steps >= audit.AUDITED_STEPS and training:
            audits.trained_steps += 1
            audits.loop_is_due |= audits.trained_steps + 1 in audit.LATER_AUDITS
        self._done(training)

    @contextlib.contextmanager
    def _running(self, place: int) -> Iterator[RunningPass]:
        shards, world = self._load.shards, self._model.world
        with _randomness.preserved(world.device), self._model.running(shards[place], place == len(shards) - 1) as one:
            # Seed dropout so that it differs between passes and ranks, but repeats in a resumed run.
            _randomness.reseed(self._load.plan_digest, world.rank, place, device=world.device)
            yield one

    def _weight(self, shard: Shard) -> float:
        return 0.0 if shard.filler else 1 / max(1, self.label_count)

    def _run_checked_loss(self, scales: list[torch.Tensor | None]) -> float:
        """Run the step again, with the same dropout, on the loss that was checked at the start. Return its mean."""
        model, total = self._model, torch.zeros((), dtype=torch.float64, device=self._model.world.device)
        with model.replicas.step():
            for place, (shard, scale) in enumerate(zip(self._load.shards, scales, strict=True)):
                with self._running(place) as current:
                    loss = model.loss(model.inputs(shard, copy=True))
                    total.add_(loss.detach().reshape(()), alpha=self._weight(shard))
                    current.backward(loss if scale is None else loss * scale, self._weight(shard) * model.world.size)
        model.replicas.reduce()
        return float(model.world.sum(total))

    def _count_labels(self, *flags: bool) -> list[bool]:
        """Count all ranks' valid labels, and return whether each flag is set on any rank.

        Also check that their plans match, or all-to-alls would mix up data.
        """
        world, digest = self._model.world, self._load.plan_digest % 2**_randomness.SUMMED_DIGEST_BITS
        own = [sum(shard.labels for shard in self._load.shards), digest, *flags]
        labels, digests, *counts = world.sum(torch.tensor(own)).tolist()
        if digests != digest * world.size:
            raise TrainerError(
                f"The ranks have different plans for step {self.number}. Give all the same data set, lengths, "
                "tokens_per_step, seed and epoch, and load the same state on each."
            )
        self._label_count = int(labels)
        return list(map(bool, counts))
