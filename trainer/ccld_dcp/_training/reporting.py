"""Tells ccld's probe this rank's planned work for each step, and then its measured compute time."""

from ccld_probe.hook import _plans

from .._data.loading import LoadedStep
from .._runtime.stopwatch import Stopwatch


class Reporter:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._number = 0
        self._unreported: list[Stopwatch] | None = None  # one for each pass of the last finished step

    def begin(self, number: int, load: LoadedStep, layers: int) -> None:
        self.flush()
        self._number = number
        shards = [shard for shard in load.shards if not shard.filler]
        _plans.planned(
            number,
            seconds=load.computing_seconds if shards else 0.0,
            parallel_size=max((shard.size for shard in shards), default=1),
            passes=len(shards),
            recomputed_layers=max((shard.recomputed for shard in shards), default=0),
            layers=layers,
            tokens=sum(shard.counts[shard.member] for shard in shards),
        )

    def end(self, passes: list[Stopwatch]) -> None:
        """Report a finished step's compute time. On a GPU, wait until the next step, when reading it costs no sync."""
        self._unreported = passes
        if not self._on_gpu:
            self.flush()

    def flush(self) -> None:
        if self._unreported is not None:
            _plans.measured(self._number, sum(stopwatch.seconds() for stopwatch in self._unreported))
            self._unreported = None
