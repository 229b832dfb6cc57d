"""Reads and judges the node's hardware for `ccld check --health`."""

import time
from collections.abc import Iterator

from ccld._check._gpus import gpu_faults
from ccld._check._ports import port_faults
from ccld._check._result import counted
from ccld._check._survey import Survey, survey_of
from ccld._check.children import collectors
from ccld_probe.agent.collectors._infiniband import UP


def answer(deadline: float) -> Iterator[dict[str, object]]:
    found = survey_of(next(collectors.answer(deadline - time.monotonic())))
    if faults := [*gpu_faults(found), *port_faults(found)]:
        yield {"line": f"FAULT: {' '.join(faults)}"}
    elif unread := list(_unread(found)):
        yield {"line": f"UNKNOWN: No fault was found, but not everything could be read: {'; '.join(unread)}."}
    else:
        active = sum(port.state in UP for port in found.hardware.ports)
        yield {"line": f"OK: {counted(len(found.hardware.gpus), 'GPU')} and {counted(active, 'active port')}."}


def _unread(found: Survey) -> Iterator[str]:
    """List what gave no answer. That is no fault: a busy driver is slow, and a bad upgrade hits every node at once."""
    yield from (f"GPU {one.gpu.number} does not answer" for one in found.hardware.gpus if one.unresponsive)
    absent = "nvml" if found.no_library or found.no_driver else ""
    yield from (error for name, error in found.hardware.errors.items() if error and name != absent)
