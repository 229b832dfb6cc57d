"""`ccld check --health`: tells a scheduler whether this node's own hardware has a fault."""

import contextlib
import os
import time

from ._child import ask

# Both leave time, within the 10 s that we promise, for ccld to start and for a killed child to die.
_READING_S, _LIMIT_S = 6.0, 7.0


def check_health() -> int:
    """Print one line, and return 1 only for a fault. Nothing else may return 1, since the node is drained for it."""
    try:
        # Drivers and ccld's dependencies are loaded only in the child, where a crash or a hang is harmless.
        facts, mishap = ask("health", _LIMIT_S, time.monotonic() + _READING_S)
        line = facts.get("line") or f"UNKNOWN: The process that reads the hardware {mishap or 'gave no answer'}."
    except Exception as error:
        line = f"UNKNOWN: ccld could not check the hardware ({error!r})."
    with contextlib.suppress(OSError):  # an output that is closed or full must not change the status
        os.write(1, "".join(letter if " " <= letter <= "~" else "?" for letter in line).encode() + b"\n")
    return int(line.startswith("FAULT"))
