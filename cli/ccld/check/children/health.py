"""Reads the node's hardware, and makes the line that `ccld check --health` prints."""

import time
from collections.abc import Iterator

from ccld.check.children import collectors
from ccld.check.gpus import gpu_faults
from ccld.check.ports import port_faults
from ccld.check.survey import Survey, survey_of
from ccld.output.messages import counted
from ccld_probe.agent.collectors.infiniband import UP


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
    """List the GPUs and collectors that did not answer. A busy driver or a bad upgrade is no fault of this node."""
    yield from (f"GPU {one.gpu.number} does not answer" for one in found.hardware.gpus if one.unresponsive)
    absent = "nvml" if found.no_library or found.no_driver else ""
    yield from (error for name, error in found.hardware.errors.items() if error and name != absent)
