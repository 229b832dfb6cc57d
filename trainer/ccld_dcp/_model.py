"""The user's model, made ready for one pass at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ccld_dcp import _attention, _blocks, _exchange
from ccld_dcp._errors import TrainerError
from ccld_dcp._hugging_face import HuggingFace
from ccld_dcp._replicas import device_of, replicas_of
from ccld_dcp._shards import Shard
from ccld_dcp._stopwatch import Stopwatch
from ccld_dcp._world import World

Loss = Callable[[dict[str, Any]], torch.Tensor]


@dataclass(frozen=True)
class Pass:
    scope: _attention.Scope
    stopwatch: Stopwatch

    def backward(self, loss: torch.Tensor, weight: float) -> None:
        with contextlib.ExitStack() as reducing:

            def pause() -> None:
                reducing.enter_context(self.stopwatch.paused())

            weighted = loss * weight
            # Queued first, so it runs before DDP and FSDP wait for their reductions.
            weighted.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(pause))
            weighted.backward()
        self.scope.awaits_backward = False


class Model:
    def __init__(self, module: nn.Module, blocks: Sequence[nn.Module] | None, loss: Loss | None) -> None:
        self.module, self._loss = module, loss
        self.hugging_face = HuggingFace(module)
        self.world = World(device_of(module))
        self.copy_stream = torch.cuda.Stream(self.world.device) if self.world.device.type == "cuda" else None
        self.replicas = replicas_of(module, self.world)
        self.blocks = list(dict.fromkeys(_blocks.find_blocks(module) if blocks is None else blocks))
        if not set(self.blocks) <= set(module.modules()):
            raise TrainerError("blocks must be modules of the model.")

    @contextlib.contextmanager
    def running(self, shard: Shard, last: bool) -> Iterator[Pass]:
        stopwatch, counts = Stopwatch(self.world.device), shard.counts
        group = self.world.group(shard.size)
        members = _exchange.Members(group, shard.member, counts, stopwatch) if group else None
        scope = _attention.Scope(shard.grids, counts[shard.member], members)
        with (
            _attention.within(scope),
            self.hugging_face.attending(),
            _blocks.recomputing(self.blocks, shard.recomputed),
            self.replicas.one_pass(last, stopwatch),
        ):
            yield Pass(scope, stopwatch)
        stopwatch.stop()

    def inputs(self, shard: Shard) -> dict[str, Any]:
        device = self.world.device
        # A model may write to its inputs, and the filler is used again.
        fields = {name: field.to(device, non_blocking=True, copy=shard.filler) for name, field in shard.fields.items()}
        return self.hugging_face.inputs(fields)

    def loss(self, inputs: dict[str, Any]) -> torch.Tensor:
        """As the user's loop will compute it."""
        output: Any = self._loss(inputs) if self._loss else self.module(**inputs)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TrainerError(
                "The trainer measures the model on its loss, and model(**inputs) returns none. Return the loss, "
                "or pass prepare() a function from the inputs to the loss, as loss=."
            )
        return loss
