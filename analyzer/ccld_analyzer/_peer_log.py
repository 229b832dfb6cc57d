"""A log for what peers cause, which they cannot flood."""

import logging
import time

# A cluster with the wrong token is refused a thousand times a second.
_REPEAT_AFTER_S = 60.0
_MOST_KINDS = 100


class Seldom(logging.Filter):
    """Passes each kind of message, going by its format string, once a minute."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[str, tuple[float, int]] = {}  # until when, and how many so far

    def filter(self, record: logging.LogRecord) -> bool:
        now, kind = time.monotonic(), str(record.msg)
        if kind not in self._held and len(self._held) >= _MOST_KINDS:
            kind = ""
        until, held = self._held.get(kind, (now, 0))
        if now < until:
            self._held[kind] = until, held + 1
            return False
        self._held[kind] = now + _REPEAT_AFTER_S, 0
        if held:
            record.msg = f"{record.msg} ({held} like it were left out.)"
        return True


peer_log = logging.getLogger("ccld.analyzer.peers")
peer_log.addFilter(Seldom())
