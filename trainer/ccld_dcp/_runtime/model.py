"""Wraps the user's model to run one planned pass at a time, with that pass's ranks and recomputed layers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._data.examples import Examples
from .._data.shards import Shard
from .._errors import TrainerError
from .._world import World
from .attention import Scope, Substitute, within
from .blocks import find_blocks, recomputing
from .calls import loss_in
from .exchange import Members
from .hugging_face.adapter import HuggingFace
from .loss_scale import Scalers
from .replicas import device_of, replicas_of
from .stopwatch import Stopwatch

Loss = Callable[[dict[str, Any]], torch.Tensor]


@dataclass(frozen=True)
class RunningPass:
    """A pass whose forward half is running or done, and whose backward half is still to come."""

    scope: Scope
    stopwatch: Stopwatch

    def backward(self, loss: torch.Tensor, weight: float) -> None:
        if not loss.requires_grad:  # the check's text alone, where only an image's path is trained
            return
        with contextlib.ExitStack() as reducing:

            def pause() -> None:
                reducing.enter_context(self.stopwatch.paused())

            weighted = loss * weight
            # This callback is queued first, so the stopwatch pauses before DDP and FSDP wait for their reductions.
            weighted.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(pause))
            weighted.backward()
        self.scope.awaits_backward = False


@dataclass
class Audits:
    """What is still to be checked while the model trains."""

    trained_steps: int = 0
    loop_is_due: bool = True
    kinds: frozenset[object] = frozenset()  # of the samples on which the loop was audited
    modes: list[bool] | None = None  # in which the model was checked last
    check_again: Callable[[], None] = lambda: None


class Model:
    def __init__(
        self, module: nn.Module, blocks: Sequence[nn.Module] | None, loss: Loss | None, per_sample: Sequence[str]
    ) -> None:
        if isinstance(per_sample, str) or not all(isinstance(name, str) for name in per_sample):
            raise TrainerError(f"per_sample must be a list of field names, and is {per_sample!r}.")
        self.module, self._loss, self.scalers = module, loss, Scalers()
        self.trains_on_own_loss = False  # the checked loss is what `module(**inputs)` returns
        self.audits = Audits()
        self._modules = list(module.modules())
        self.checked: dict[int, Any] = {}  # what the check found, by a digest of what it was run on
        self.hugging_face = HuggingFace(module, frozenset(per_sample))
        self.layout = self.hugging_face.layout
        self.world = World(device_of(module))
        self.copy_stream = torch.cuda.Stream(self.world.device) if self.world.device.type == "cuda" else None
        self.replicas = replicas_of(module, self.world)
        self.candidates = list(dict.fromkeys(find_blocks(module) if blocks is None else blocks))
        self.blocks: list[nn.Module] = []  # the candidates that run, in the order in which they are recomputed
        if not set(self.candidates) <= set(module.modules()):
            raise TrainerError("blocks must be modules of the model.")

    def modes(self) -> list[bool]:
        return [module.training for module in self._modules]

    def adapted(self, examples: Examples) -> Examples:
        """Return the examples with the ballast that this model needs."""
        return dataclasses.replace(
            examples, ballasted=self.replicas.reduces_in_backward or self.hugging_face.frozen_text
        )

    @contextlib.contextmanager
    def running(
        self, shard: Shard, last: bool, substitute: Substitute | None = None, untouched: bool = False
    ) -> Iterator[RunningPass]:
        """Set the model up for one pass. The check replaces attention by `substitute`, or leaves it `untouched`."""
        stopwatch, counts = Stopwatch(self.world.device), shard.counts
        group = None if substitute else self.world.group(shard.size)
        members = Members(group, shard.member, counts, stopwatch) if group else None
        scope = Scope(shard.grids, counts[shard.member], members, substitute, shard.pieces)
        with (
            within(scope),
            # `torch.compile` would compile everything again for a dimension of size 1.
            torch.compiler.set_stance("force_eager") if scope.tokens == 1 else contextlib.nullcontext(),
            self.hugging_face.untouched() if untouched else self.hugging_face.attending(shard, self.world.device),
            recomputing(self.candidates, self.blocks[: shard.recomputed]),
            self.replicas.one_pass(last, stopwatch),
        ):
            yield RunningPass(scope, stopwatch)
        stopwatch.stop()

    def inputs(self, shard: Shard, copy: bool = False) -> dict[str, Any]:
        device = self.world.device
        # Copy a filler's tensors, because the filler is reused and a model may write to its inputs.
        copy, given = copy or shard.filler, shard.fields | shard.whole
        fields = {name: field.to(device, non_blocking=True, copy=copy) for name, field in given.items()}
        return self.hugging_face.inputs(fields)

    def loss(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Run the forward pass and return the loss, in the same way as the user's training loop will."""
        loss = loss_in(self._loss(inputs) if self._loss else self.module(**inputs))
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TrainerError(
                "The trainer measures the model on its loss, and model(**inputs) returns none. Return the loss, "
                "or pass prepare() a function from the inputs to the loss, as loss=."
            )
        return loss
