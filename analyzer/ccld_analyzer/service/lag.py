"""Measures how long an agent's batches wait before they are read, so that ranks' deaths can be put in order."""

from prometheus_client import Histogram, disable_created_metrics

# The smallest delay seen is taken as the network's, plus clock drift. It may rise by this many seconds a second.
_BASELINE_RISE = 0.05
# A longer silence ends the stream, so a larger lag only means that the sender's clock stood still.
_MAX_LAG_S = 30.0
# Agents report once a second, and count as silent after a few seconds.
_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


def lag_histogram() -> Histogram:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    return Histogram("ccld_batch_lag_seconds", "How long a batch waited to be read.", buckets=_BUCKETS_S, registry=None)


class Lag:
    def __init__(self, accepted_at: float) -> None:
        self._accepted_at = self._read_at = accepted_at
        self._baseline_s = 0.0

    def of(self, stream_age_ns: int, now: float) -> float:
        """Return how long a batch waited. It was sent `stream_age_ns` after its stream opened; 0 means unknown."""
        if not stream_age_ns:
            return 0.0
        delay_s = now - self._accepted_at - stream_age_ns / 1e9
        self._baseline_s = min(self._baseline_s + _BASELINE_RISE * (now - self._read_at), delay_s)
        self._read_at = now
        return min(delay_s - self._baseline_s, _MAX_LAG_S)
