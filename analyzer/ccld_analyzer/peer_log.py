"""Rate-limited logging, so that network clients cannot flood the analyzer's log."""

import logging
import time

# A cluster with the wrong token is refused a thousand times a second.
_REPEAT_AFTER_S = 60.0
_MAX_KINDS = 100


class RateLimitFilter(logging.Filter):
    """A log filter that passes one message a minute for each format string."""

    def __init__(self) -> None:
        super().__init__()
        self._muted: dict[str, tuple[float, int]] = {}  # by format string: muted until when, and how many muted

    def filter(self, record: logging.LogRecord) -> bool:
        now, kind = time.monotonic(), str(record.msg)
        if kind not in self._muted and len(self._muted) >= _MAX_KINDS:
            kind = ""
        until, muted = self._muted.get(kind, (now, 0))
        if now < until:
            self._muted[kind] = until, muted + 1
            return False
        self._muted[kind] = now + _REPEAT_AFTER_S, 0
        if muted:
            record.msg = f"{record.msg} ({muted} similar messages were left out.)"
        return True


peer_log = logging.getLogger("ccld.analyzer.peers")
peer_log.addFilter(RateLimitFilter())
