"""Runs the agent's hardware collectors until they have read every device, or until a timeout."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import pynvml

from ccld_probe.agent.collectors.registry import Collectors
from ccld_proto.v1 import telemetry_pb2 as wire

_POLL_S = 0.02
# Each GPU is read every 2 s.
_SECOND_READING_S = 2.5
# Throttle reasons that are not faults: the GPU is idle, has a clock setting, or is at its power cap.
_ORDINARY_REASONS = 0x1 | 0x2 | 0x4
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def answer(timeout_s: float) -> Iterator[dict[str, object]]:
    deadline = time.monotonic() + timeout_s
    collectors = Collectors()
    snapshot = _read(collectors, deadline - _SECOND_READING_S)
    earlier = {health.gpu.index: health.throttle_reasons for health in snapshot.gpus}
    # NVML also reports a hardware slowdown while a clock is merely changing, so a reason counts only if it shows twice.
    if any(reasons & ~_ORDINARY_REASONS for reasons in earlier.values()):
        time.sleep(_SECOND_READING_S)
    snapshot = _read(collectors, deadline)
    for health in snapshot.gpus:
        health.throttle_reasons &= earlier.get(health.gpu.index, 0)
    errors = " ".join(collector.error for collector in snapshot.collectors)
    yield {
        "snapshot": snapshot.SerializeToString().hex(),
        "in_use": collectors.nvml.in_use(),
        "no_library": str(pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)) in errors,
        "no_driver": str(pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)) in errors,
    }
    # This comes last, because it reads sysfs on this thread, which may hang.
    yield {"expected": collectors.nvml.expected or any(map(_is_gpu, collectors.sysfs.glob("bus/pci/devices/*")))}


def _read(collectors: Collectors, deadline: float) -> wire.Hardware:
    """Return a hardware snapshot once every device has been read and no NVML call is overdue, or at the deadline."""
    while True:
        read, snapshot = collectors.polls > 0, collectors.hardware()
        if (read and not any(health.unresponsive_ns for health in snapshot.gpus)) or time.monotonic() > deadline:
            return snapshot
        time.sleep(_POLL_S)


def _is_gpu(device: Path) -> bool:
    with contextlib.suppress(OSError):
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        return vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS)
    return False
