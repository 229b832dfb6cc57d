"""Checks, in a run's first steps, what the check at the start cannot see: the loop's own loss, and the reduction."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from .._data.samples import IGNORED, has_labels
from .._data.shards import Shard
from .._errors import TrainerError
from .._profiling.dry_run import buffers_kept
from .._runtime import sketches
from .._runtime.calls import Calls
from .._runtime.model import Model
from .._runtime.replicas import local_part, shard_name

AUDITED_STEPS = 2  # in which replicas are compared; the second shows whether the optimizers kept the weights alike
# The loop is audited in these steps too, because a term of its loss may be 0 at the start, as with a new LoRA.
LATER_AUDITS = (10, 100)
# How far the loop's (loss, gradient) may be from the checked ones. In 16 bits, two ways to write one loss round apart.
_TOLERANCES, _TOLERANCES_16 = (1e-4, 3e-3), (0.02, 0.25)
_REPLICA_TOLERANCE, _REPLICA_TOLERANCE_16 = 1e-5, 2e-3  # replicas get the same bits, unless their hardware differs


class LoopAudit:
    """Watches the loop for one step. Unless each loss is simply the model's own, it runs the step again to compare."""

    def __init__(self, model: Model) -> None:
        self._model, self.calls = model, Calls(model.module)
        self._unchecked = self._weighted = self._in_16_bits = self._misplaced = False
        model.replicas.rest()
        self._before = sketches.of_gradients(model.module)  # a loop may leave earlier gradients in place

    def note(self, shard: Shard, loss: torch.Tensor, scaled: bool, weighted: bool, in_16_bits: bool) -> None:
        if weighted and has_labels(shard.fields) and shard.fields["labels"].numel() == loss.numel():
            self._misplaced |= bool(loss.detach().flatten().cpu()[shard.fields["labels"].flatten() == IGNORED].any())
        self._unchecked |= not (self._model.trains_on_own_loss and self.calls.returned(loss, scaled))
        self._weighted |= weighted
        self._in_16_bits |= in_16_bits

    def check(self, loss: float, again: Callable[[], float]) -> bool:
        """Raise unless the step's `loss` and gradients are those of the checked loss, which `again` runs.

        Return False if this step cannot tell, because its scaled gradients overflowed.
        """
        module, world = self._model.module, self._model.world
        flags = torch.tensor([self._unchecked, self._weighted, self._in_16_bits, self._misplaced], dtype=torch.int64)
        unchecked, weighted, in_16_bits, misplaced = world.sum(flags).tolist()
        if misplaced:
            raise TrainerError("The loop gives a loss to tokens with no label. The batch's labels are shifted already.")
        if not unchecked:
            return True
        found = [now - before for now, before in zip(sketches.of_gradients(module), self._before, strict=True)]
        if not sketches.norms(world, found).isfinite().all():
            return False
        with _gradients_parked(module), buffers_kept(module):
            checked = again()
            expected = sketches.of_gradients(module)
        error = float(sketches.norms(world, found, expected).norm() / sketches.norms(world, expected).norm())
        of_loss, of_gradient = _TOLERANCES_16 if in_16_bits else _TOLERANCES
        if abs(loss - checked) > of_loss * abs(checked) or (error > of_gradient and not weighted):
            raise TrainerError(
                f"The loop's loss is not the one that was checked: it is {loss:.6g} for {checked:.6g}, with a gradient "
                f"{error:.0%} off. It must be a sum over the batch's labels, which are shifted already. If it is, pass "
                "prepare() the function that computes it, as loss=, so that it is checked."
            )
        return True


@contextlib.contextmanager
def _gradients_parked(model: nn.Module) -> Iterator[None]:
    """Keep the gradients on the host meanwhile, since the passes were planned to fill the device."""
    parked = [(each, each.grad) for each in sketches.trained(model)]
    values = [None if gradient is None else local_part(gradient).to("cpu", copy=True) for _, gradient in parked]
    model.zero_grad(set_to_none=False)
    try:
        yield
    finally:
        for (parameter, gradient), value in zip(parked, values, strict=True):
            parameter.grad = gradient
            if gradient is not None and value is not None:
                local_part(gradient).copy_(value)


def check_replicas(model: Model) -> None:
    """Raise unless the ranks that hold the same part of a weight also have the same values and gradients for it."""
    if model.world.size == 1:
        return
    weights = sketches.trained(model.module)
    own = {"gradients": sketches.of_gradients(model.module), "weights": sketches.sketch(weights)}
    parts = [shard_name(weight) for weight in weights]
    everyone = model.world.gather({what: _fingerprints(parts, sketch) for what, sketch in own.items()})
    tolerance = _REPLICA_TOLERANCE_16 if any(weight.itemsize < 4 for weight in weights) else _REPLICA_TOLERANCE
    for what in own:
        first: dict[object, tuple[int, float, float]] = {}
        for rank, fingerprints in enumerate(everyone):
            for part, (value, size) in fingerprints[what].items():
                other, its_value, its_size = first.setdefault(part, (rank, value, size))
                if abs(value - its_value) + abs(size - its_size) > tolerance * max(size, its_size):
                    raise TrainerError(
                        f"Ranks {other} and {rank} have different {what} after a step's batches, so they would train "
                        "different models. Call the model that prepare() got, leave its gradient sync on, and give "
                        "every rank the same weights and optimizer. If a pass may leave weights unused, give DDP "
                        "find_unused_parameters=True."
                    )


def _fingerprints(parts: Sequence[object], sketch: sketches.Sketch) -> dict[object, tuple[float, float]]:
    """Return a projection and the length of all vectors of each part."""
    found = {}
    for part in set(parts):
        joined = torch.cat([vector.cpu() for name, vector in zip(parts, sketch, strict=True) if name == part])
        found[part] = float(joined @ sketches.wave(joined, len(joined)).double()), float(joined.norm())
    return found
