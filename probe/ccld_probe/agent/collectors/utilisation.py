"""Samples whether one GPU is running kernels, but only while the analyzer asks about the GPU's quiet rank."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from ccld_proto.v1 import telemetry_pb2 as wire

from .poller import Poller

# NVML's figure is the share of its latest period, 1/6 s to 1 s by the model, in which any kernel ran.
_SAMPLE_EVERY_S = 0.5
# A sample older than this says nothing of the present, and a longer gap between samples starts a new run.
_STALE_S = 1.5
# How often to check for MIG and MPS: as often as the GPU's processes are listed.
_SHARING_EVERY_S = 2.0
# An idle GPU sometimes shows 1%, and a kernel that spins shows close to 100%.
_IDLE_PERCENT, _BUSY_PERCENT = 1, 90
_UNSUPPORTED = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound, pynvml.NVMLLibraryMismatchError)


class Use(NamedTuple):
    readable: bool = False
    kind: wire.GpuUse = wire.GPU_USE_UNSPECIFIED
    lasted_s: float = 0.0


class _Run(NamedTuple):
    """Consecutive samples that showed the same kind of use."""

    survey: float
    kind: wire.GpuUse
    first_at: float
    last_at: float


class Utilisation:
    """Samples a GPU's utilisation on its own thread, because the poll of the GPU's health can be slow."""

    def __init__(self, gpu: str, handle: Any, closed: threading.Event) -> None:
        self.needs_reset = False  # according to the latest sample
        self._handle = handle
        self._survey: float | None = None  # the time at which the current survey began
        self._run: _Run | None = None
        self._shared, self._shared_at = False, -_SHARING_EVERY_S
        self._poller = Poller(f"utilisation of {gpu}", self._poll, closed)

    def watch(self, survey: float) -> Use:
        """Start or continue sampling for the survey that began at the time `survey`, and return the use so far."""
        is_new, self._survey = survey != self._survey, survey
        self._poller.start(poll_now=is_new)
        run, now = self._run, time.monotonic()
        if self._poller.unresponsive_ns():
            return Use()
        if run is None or run.survey != survey or now - run.last_at > _STALE_S:
            return Use(readable=True)
        return Use(True, run.kind, run.last_at - run.first_at) if run.kind else Use()

    def stop(self) -> None:
        self._survey = self._run = None
        self.needs_reset = False

    def _poll(self) -> float | None:
        if (survey := self._survey) is None:
            return None
        now = time.monotonic()
        kind, run = self._sample(now), self._run
        if run and (run.survey, run.kind) == (survey, kind) and now - run.last_at <= _STALE_S:
            self._run = run._replace(last_at=now)
        else:
            self._run = _Run(survey, kind, now, now)
        return _SAMPLE_EVERY_S

    def _sample(self, now: float) -> wire.GpuUse:
        try:
            if now - self._shared_at >= _SHARING_EVERY_S:
                self._shared, self._shared_at = self._is_shared(), now
            if self._shared:
                return wire.GPU_USE_UNSPECIFIED
            percent = self._poller.call(pynvml.nvmlDeviceGetUtilizationRates, self._handle).gpu
        except pynvml.NVMLError as error:
            self.needs_reset = isinstance(error, pynvml.NVMLError_ResetRequired)
            return wire.GPU_USE_UNSPECIFIED
        self.needs_reset = False
        if percent <= _IDLE_PERCENT:
            return wire.GPU_USE_IDLE
        return wire.GPU_USE_BUSY if percent >= _BUSY_PERCENT else wire.GPU_USE_MIXED

    def _is_shared(self) -> bool:
        """Return whether MIG or MPS shares out the GPU, so that its utilisation is not that of one process."""
        mig = self._query_if_supported(pynvml.nvmlDeviceGetMigMode)
        if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            return True
        return bool(self._query_if_supported(pynvml.nvmlDeviceGetMPSComputeRunningProcesses))

    def _query_if_supported(self, function: Callable[[Any], Any]) -> Any:
        try:
            return self._poller.call(function, self._handle)
        except _UNSUPPORTED:
            return None
