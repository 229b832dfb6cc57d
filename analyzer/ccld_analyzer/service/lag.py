"""How long a stream's batches wait before they are read. Deaths are put in order by when they were sent."""

import bisect

# The least delay is the network's, or a drift between two clocks. It is found afresh at this many seconds a second.
_FORGETTING = 0.05
# A longer silence ends the stream, so it was the sender's clock that stood still.
_LONGEST_S = 30.0
# Agents report once a second, and count as silent after a few.
LAG_BOUNDS_S = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


class Lags:
    """Those of all streams, as a histogram."""

    def __init__(self) -> None:
        self.counts = [0] * (len(LAG_BOUNDS_S) + 1)
        self.total_s = 0.0

    def add(self, lag_s: float) -> None:
        self.counts[bisect.bisect_left(LAG_BOUNDS_S, lag_s)] += 1
        self.total_s += lag_s


class Lag:
    def __init__(self, accepted_at: float) -> None:
        self._accepted_at = self._read_at = accepted_at
        self._least_s = 0.0

    def of(self, stream_age_ns: int, now: float) -> float:
        """0 for an agent that does not say when it sends."""
        if not stream_age_ns:
            return 0.0
        delay_s = now - self._accepted_at - stream_age_ns / 1e9
        self._least_s = min(self._least_s + _FORGETTING * (now - self._read_at), delay_s)
        self._read_at = now
        return min(delay_s - self._least_s, _LONGEST_S)
