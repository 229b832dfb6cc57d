"""Measures a rank's compute time, without its waits for other ranks."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch


class Stopwatch:
    """A timer that runs from its creation until `stop`. On a GPU it records events, so timing never blocks the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []  # a start, a stop, a start, and so on
        self._pauses = 0
        self._mark()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        if self._pauses == 1:
            self._mark()
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._mark()

    def stop(self) -> None:
        self._mark()

    def seconds(self) -> float:
        """Return the time measured outside pauses. Call it after `stop`. It waits for the GPU to reach that point."""
        laps = zip(self._marks[::2], self._marks[1::2], strict=True)
        if self._device.type != "cuda":
            return float(sum(end - start for start, end in laps))
        self._marks[-1].synchronize()
        return float(sum(start.elapsed_time(end) for start, end in laps)) / 1000

    def _mark(self) -> None:
        if self._device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record(torch.cuda.current_stream(self._device))
        else:
            self._marks.append(time.perf_counter())
