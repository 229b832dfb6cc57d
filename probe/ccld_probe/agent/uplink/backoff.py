"""The wait before each attempt to reconnect to the analyzer."""

import random

_FIRST_WAIT_S = 0.2
# Short, because a restarted analyzer sees nothing until its agents reconnect.
_MAX_WAIT_S = 2.0
# A stream that ends sooner counts as a failure, even if the analyzer first accepted it.
STEADY_AFTER_S = 10.0


class Backoff:
    def __init__(self) -> None:
        self._wait_s = _FIRST_WAIT_S
        self._jitter = random.Random()  # all hosts lose the analyzer at the same moment

    def wait_s(self, lasted_s: float) -> float:
        if lasted_s >= STEADY_AFTER_S:
            self._wait_s = _FIRST_WAIT_S
        wait_s, self._wait_s = self._wait_s, min(2 * self._wait_s, _MAX_WAIT_S)
        return wait_s * self._jitter.uniform(0.5, 1.5)
