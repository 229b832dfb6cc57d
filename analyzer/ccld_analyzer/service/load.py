"""Measures whether the analyzer keeps up with its agents, by how long its event loop is idle."""

import logging
import math
import selectors
import time
from collections import deque
from typing import Any

from ..monitor.summaries import SHEDDING

_log = logging.getLogger("ccld.analyzer")

# When the analyzer is busy for more than this share of 2 s, batches queue up, and agents wrongly seem silent.
_SATURATED, _LAGGING_S = 0.9, 2.0
# To shed load is to stop looking for slowdowns. It starts only after this long, because a large job's start or stop
# saturates the analyzer for some seconds.
_OVERLOADED_S = 10.0
# Load is not shed while the number of ranks grows by this factor: shedding does not speed up new ranks' arrival.
_ARRIVING = 1.05
# Shedding ends after 20 s below this load. The wait doubles each time that the overload comes back.
_RELIEVED, _FIRST_RELIEF_S, _MAX_RELIEF_S = 0.6, 20.0, 600.0


class IdleSelector(selectors.DefaultSelector):
    """An event loop's selector that adds up idle time. Unlike CPU time, that also shows a shortage of cores."""

    seconds = 0.0

    def select(self, timeout: float | None = None) -> Any:
        began = time.monotonic()
        try:
            return super().select(timeout)
        finally:
            self.seconds += (time.monotonic() - began) * (timeout is None or timeout > 0)


class Load:
    def __init__(self) -> None:
        self.busy = 0.0  # the share of the last 2 s that the analyzer spent working
        self.lagging = self.shedding = False
        self._readings: deque[tuple[float, float]] = deque()
        self._relief_s, self._switched_at, self._busy_at = _FIRST_RELIEF_S, -math.inf, -math.inf
        self._ranks, self._arrived_at = 0, -math.inf

    def note(self, now: float, idle_s: float, ranks: int = 0) -> None:
        """Update the load from the event loop's total idle time and the number of ranks that are tracked."""
        if ranks > _ARRIVING * self._ranks:
            self._arrived_at = now
        self._ranks = ranks
        self._readings.append((now, idle_s))
        while len(self._readings) > 2 and now - self._readings[1][0] >= _OVERLOADED_S:
            self._readings.popleft()
        self.busy = self._busy(_LAGGING_S)
        self.lagging = self.busy > _SATURATED
        if self.busy > _RELIEVED:
            self._busy_at = now
        overloaded = self.lagging and now - self._arrived_at >= _OVERLOADED_S and self._busy(_OVERLOADED_S) > _SATURATED
        if overloaded and not self.shedding:
            again = now - self._switched_at < _MAX_RELIEF_S
            self._relief_s = min(2 * self._relief_s, _MAX_RELIEF_S) if again else _FIRST_RELIEF_S
            self.shedding, self._switched_at = True, now
            _log.warning("%s Give it a core of its own, or share the jobs among more analyzers.", SHEDDING)
        elif self.shedding and now - self._busy_at >= self._relief_s:
            self.shedding, self._switched_at = False, now
            _log.info("The analyzer is no longer overloaded, and looks for slowdowns again.")

    def _busy(self, span_s: float) -> float:
        """Return the share of the last `span_s` that was spent working, or 0 if the analyzer is not yet that old."""
        now, idle_s = self._readings[-1]
        earlier = [reading for reading in self._readings if now - reading[0] >= span_s]
        return 1 - (idle_s - earlier[-1][1]) / (now - earlier[-1][0]) if earlier else 0.0
