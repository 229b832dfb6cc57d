"""Tells the probe what this rank plans for each step, and how long it then computed."""

from ccld_dcp._loading import Load
from ccld_dcp._stopwatch import Stopwatch
from ccld_probe.hook import _plans


class Reporter:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._number = 0
        self._untold: list[Stopwatch] | None = None  # the passes of a step that has ended

    def begin(self, number: int, load: Load, layers: int) -> None:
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
        """A GPU's time is read as the next step begins, when the host has waited for it anyway."""
        self._untold = passes
        if not self._on_gpu:
            self.flush()

    def flush(self) -> None:
        if self._untold is not None:
            _plans.measured(self._number, sum(stopwatch.seconds() for stopwatch in self._untold))
            self._untold = None
