"""What a trainer tells the probe of its plans. With no active hook, or no ring, nothing happens.

`ccld_dcp` is installed without the probe, so it makes the same two calls by itself.
"""

import contextlib
import ctypes
import sys

# The active hook is loaded under this name, and may be a copy of another release. Importing the `_library` beside this
# file could load a second library, which has no ring. So its `planned` and `measured` never change their arguments.
_ACTIVE_LIBRARY = "_ccld_hook._library"


def planned(
    step: int, *, seconds: float, parallel_size: int, passes: int, recomputed_layers: int, layers: int, tokens: int
) -> None:
    """At a step's start. `seconds` is this rank's own computing time, without exchanges or waits.

    `parallel_size` and `recomputed_layers` are the largest among its passes. A rank with no work has no passes.
    """
    _tell("planned", step, seconds, parallel_size, passes, recomputed_layers, layers, tokens)


def measured(step: int, seconds: float) -> None:
    """Before the next `planned`: the computing time that the step's passes took, likewise."""
    _tell("measured", step, seconds)


def _tell(name: str, *values: float) -> None:
    function = getattr(sys.modules.get(_ACTIVE_LIBRARY), name, None)
    if function is not None:
        with contextlib.suppress(ctypes.ArgumentError):
            function(*values)
