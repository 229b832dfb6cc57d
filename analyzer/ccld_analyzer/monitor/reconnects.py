"""Waits for a running job's agents to reconnect after the analyzer starts.

A diagnosis of only part of a job would show ranks as missing whose agents have just not connected yet.
"""

import math

from ..ingest.attempts import Attempt

# Agents retry every few seconds. If no new rank of a job has reported for this long, no more will.
_MAX_WAIT_S = 8.0


class Reconnects:
    def __init__(self, listening_since: float) -> None:
        self.waiting = False
        self.waited_s = 0.0  # how long this analyzer and those just before it have waited for a new rank; saved
        self._listening_since = listening_since
        self._waited_before: dict[int, float] = {}  # by the number of ranks that were known then
        self._reporting, self._grew_at = 0, -math.inf

    def restore(self, waited_s: float, known_ranks: int) -> None:
        self.waited_s, self._waited_before = waited_s, {known_ranks: waited_s}

    def update(self, attempt: Attempt, now: float) -> None:
        reporting, known = len(attempt.job.ranks), len(attempt.processes)
        if reporting > self._reporting:
            self._reporting, self._grew_at = reporting, now
        expected = max(attempt.job.world_size or 0, known) if attempt.born_at < self._listening_since else known
        # Earlier analyzers' waits count too, or frequent restarts would hide a rank that never reports.
        waited_s = now - self._grew_at + (self._waited_before.get(known, 0.0) if reporting >= known else 0.0)
        self.waiting = reporting < expected and waited_s < _MAX_WAIT_S and not attempt.closed
        if reporting >= known:  # an analyzer that did the whole wait by itself saves nothing for the next
            self.waited_s = waited_s if reporting < expected and now - self._grew_at < _MAX_WAIT_S else 0.0
