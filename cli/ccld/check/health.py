"""`ccld check --health`: tells a scheduler whether this node's own hardware has a fault."""

import contextlib
import os
import time

from .child import ask

# The command must end within 10 s. These limits leave time for ccld to start and for a killed child to exit.
_READING_S, _LIMIT_S = 6.0, 7.0


def check_health() -> int:
    """Print one line about the hardware, and return the exit status: 1 for a fault, and otherwise 0.

    An error in ccld must never return 1, because the scheduler then drains the node.
    """
    try:
        # Drivers and ccld's dependencies are loaded only in the child, where a crash or a hang is harmless.
        facts, failure = ask("health", _LIMIT_S, time.monotonic() + _READING_S)
        line = facts.get("line") or f"UNKNOWN: The process that reads the hardware {failure or 'gave no answer'}."
    except Exception as error:
        line = f"UNKNOWN: ccld could not check the hardware ({error!r})."
    with contextlib.suppress(OSError):  # a closed or full output must not change the exit status
        os.write(1, "".join(letter if " " <= letter <= "~" else "?" for letter in line).encode() + b"\n")
    return int(line.startswith("FAULT"))
