"""Whether the analyzer keeps up, going by how long its event loop has nothing to do."""

import logging
import math
import selectors
import time
from collections import deque
from typing import Any

_log = logging.getLogger("ccld.analyzer")

# Busier than this, batches queue. Agents may then seem silent, and are not.
_SATURATED, _LAGGING_S = 0.9, 2.0
# A large job's start or stop saturates it for some seconds, which is no reason to stop looking for slowdowns.
_OVERLOADED_S = 10.0
# Nor is the work of getting to know so many more ranks, which shedding would not lessen.
_ARRIVING = 1.05
# Detail is tried again after so long at this load, and after twice as long each time that that fails.
_RELIEVED, _FIRST_RELIEF_S, _LONGEST_RELIEF_S = 0.6, 20.0, 600.0

SHEDDING = "The analyzer is overloaded. It finds hangs and mismatches but no slowdowns, and may miss a lost host."


class Idleness(selectors.DefaultSelector):
    """The event loop's selector. Unlike CPU time, it also tells when the analyzer is short of a core."""

    seconds = 0.0

    def select(self, timeout: float | None = None) -> Any:
        began = time.monotonic()
        try:
            return super().select(timeout)
        finally:
            self.seconds += (time.monotonic() - began) * (timeout is None or timeout > 0)


class Load:
    def __init__(self) -> None:
        self.busy = 0.0  # the share of the last seconds
        self.lagging = self.shedding = False
        self._readings: deque[tuple[float, float]] = deque()
        self._relief_s, self._switched_at, self._pressed_at = _FIRST_RELIEF_S, -math.inf, -math.inf
        self._ranks, self._arrived_at = 0, -math.inf

    def note(self, now: float, idle_s: float, ranks: int = 0) -> None:
        """`idle_s` is a running total, and `ranks` are those that the analyzer knows."""
        if ranks > _ARRIVING * self._ranks:
            self._arrived_at = now
        self._ranks = ranks
        self._readings.append((now, idle_s))
        while len(self._readings) > 2 and now - self._readings[1][0] >= _OVERLOADED_S:
            self._readings.popleft()
        self.busy = self._busy(_LAGGING_S)
        self.lagging = self.busy > _SATURATED
        if self.busy > _RELIEVED:
            self._pressed_at = now
        overloaded = self.lagging and now - self._arrived_at >= _OVERLOADED_S and self._busy(_OVERLOADED_S) > _SATURATED
        if overloaded and not self.shedding:
            again = now - self._switched_at < _LONGEST_RELIEF_S
            self._relief_s = min(2 * self._relief_s, _LONGEST_RELIEF_S) if again else _FIRST_RELIEF_S
            self.shedding, self._switched_at = True, now
            _log.warning("%s Give it a core of its own, or share the jobs among more analyzers.", SHEDDING)
        elif self.shedding and now - self._pressed_at >= self._relief_s:
            self.shedding, self._switched_at = False, now
            _log.info("The analyzer keeps up again, and looks for slowdowns.")

    def _busy(self, span_s: float) -> float:
        """0 until it has run for that long."""
        now, idle_s = self._readings[-1]
        earlier = [reading for reading in self._readings if now - reading[0] >= span_s]
        return 1 - (idle_s - earlier[-1][1]) / (now - earlier[-1][0]) if earlier else 0.0
