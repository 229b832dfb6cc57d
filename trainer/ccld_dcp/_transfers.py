"""Copies each batch to the GPU while the one before it computes."""

from collections.abc import Sequence
from typing import Any

import torch

from ccld_dcp._model import Model
from ccld_dcp._shards import Shard


class Transfers:
    """The first copy starts at once, under the end of the step before."""

    def __init__(self, model: Model, shards: Sequence[Shard]) -> None:
        self._model, self._shards = model, shards
        self._next = self._start(0)

    def take(self, place: int) -> dict[str, Any]:
        """Each in turn."""
        inputs = self._next
        if copying := self._model.copy_stream:
            computing = torch.cuda.current_stream(copying.device)
            computing.wait_stream(copying)
            for tensor in filter(torch.is_tensor, inputs.values()):
                tensor.record_stream(computing)  # or the next copy could reuse its memory too early
        self._next = self._start(place + 1)
        return inputs

    def _start(self, place: int) -> dict[str, Any]:
        if place == len(self._shards):
            return {}
        if not self._model.copy_stream:
            return self._model.inputs(self._shards[place])
        with torch.cuda.stream(self._model.copy_stream):
            return self._model.inputs(self._shards[place].pin_memory())
