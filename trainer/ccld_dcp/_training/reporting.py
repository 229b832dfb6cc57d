"""Tells ccld's probe this rank's planned work for each step, and then its measured compute time."""

import contextlib
import ctypes
import sys

from .._data.loading import LoadedStep
from .._runtime.stopwatch import Stopwatch

# A job under ccld has the hook loaded under this name. Its `planned` and `measured` are the same in every release.
_HOOK_LIBRARY = "_ccld_hook._library"


class Reporter:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._number = 0
        self._unreported: list[Stopwatch] | None = None  # one for each pass of the last finished step

    def begin(self, number: int, load: LoadedStep, layers: int) -> None:
        self.flush()
        self._number = number
        shards = [shard for shard in load.shards if not shard.filler]
        seconds = load.computing_seconds if shards else 0.0
        parallel_size = max((shard.size for shard in shards), default=1)
        recomputed_layers = max((shard.recomputed for shard in shards), default=0)
        tokens = sum(shard.counts[shard.member] for shard in shards)
        _tell("planned", number, seconds, parallel_size, len(shards), recomputed_layers, layers, tokens)

    def end(self, passes: list[Stopwatch]) -> None:
        """Report a finished step's compute time. On a GPU, wait until the next step, when reading it costs no sync."""
        self._unreported = passes
        if not self._on_gpu:
            self.flush()

    def flush(self) -> None:
        if self._unreported is not None:
            _tell("measured", self._number, sum(stopwatch.seconds() for stopwatch in self._unreported))
            self._unreported = None


def _tell(name: str, *values: float) -> None:
    """Call a function of the hook, if the job has one. A value that the hook refuses must not stop the training."""
    function = getattr(sys.modules.get(_HOOK_LIBRARY), name, None)
    if function is not None:
        with contextlib.suppress(ctypes.ArgumentError):
            function(*values)
