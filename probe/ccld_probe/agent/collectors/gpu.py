"""Polls one GPU through NVML, for its faults, clocks and processes."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pynvml

from ccld_proto.v1 import telemetry_pb2 as wire

from .poller import Poller
from .utilisation import Utilisation
from .xids import Xids

# Each call takes a driver lock that the job's calls may need. Xid errors come at once, as events.
_POLL_EVERY_S = 2.0
# Each NVLink takes a call. This rate still sees one go down before a wait becomes a stall.
_POLLS_PER_LINK_CHECK = 2
# For links that have never been active, which on most GPUs are the majority.
_POLLS_PER_LINK_SEARCH = 16
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, for which an older pynvml has no name. An older driver refuses the field.
_RECOVERY_ACTION_FIELD = 230
# Less than a CUDA context takes. An idle GPU shows a few MiB, apart from what the driver reserves.
_IDLE_MEMORY_BYTES = 128 << 20
_UNAVAILABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,  # a link number that this GPU does not have
)


@dataclass(frozen=True, order=True)
class _Event:
    at_ns: int = field(default_factory=time.monotonic_ns, kw_only=True)
    kind: wire.GpuEventKind
    value: int = 0
    undated: bool = False  # the first poll found it, so its real time is unknown


class Gpu(Poller):
    def __init__(self, index: int, closed: threading.Event) -> None:
        super().__init__(f"GPU {index}", self._poll_gpu, closed)
        self.identity = wire.Gpu(index=index)
        # Kept when a poll fails, so that it still lists the processes of a lost GPU.
        self.bytes_by_pid: dict[int, int] = {}
        # Whether memory was in use at the first poll. NVML counts another container's memory, if not its processes.
        self.held_memory = False
        self.utilisation: Utilisation | None = None
        self._handle: Any = None
        self._xids: Xids | None = None
        self._gauges = wire.GpuHealth()
        self._lost: _Event | None = None
        self._reset: _Event | None = None
        self._reset_demanded = False  # by a call in the current poll
        self._recovery: _Event | None = None
        self._ecc: _Event | None = None
        self._ecc_count: int | None = None
        self._links_seen_active: set[int] = set()
        self._links_down: dict[int, _Event] = {}
        self._complete_polls = 0
        # An unexpected error in the latest complete poll, and in the current one.
        self._query_error = self._new_query_error = ""
        self.start()

    @property
    def processes_known(self) -> bool:
        """Whether the GPU has listed its processes, or is blocked so that waiting for the list is pointless."""
        return bool(self.polls or self.bytes_by_pid or self.unresponsive_ns())

    def health(self) -> wire.GpuHealth:
        xids = self._xids.latest_ns if self._xids else {}
        events = [_Event(wire.GPU_EVENT_KIND_XID, xid, at_ns=at_ns) for xid, at_ns in xids.items()]
        events += filter(None, [self._lost, self._reset, self._recovery, self._ecc, *self._links_down.values()])
        health = wire.GpuHealth(gpu=self.identity, unresponsive_ns=self.unresponsive_ns())
        if not health.unresponsive_ns and not self._lost:
            health.MergeFrom(self._gauges)
        now_ns = time.monotonic_ns()
        for event in sorted(events):
            health.events.add(kind=event.kind, value=event.value, age_ns=now_ns - event.at_ns, undated=event.undated)
        return health

    def error(self) -> str:
        if self._lost or self.unresponsive_ns():  # these are faults of the GPU, not of the collector
            return ""
        return super().error() or self._query_error or (self._xids.error() if self._xids else "")

    def _poll_gpu(self) -> float:
        try:
            self._new_query_error, self._reset_demanded = "", False
            self._read_all()
            self._query_error = self._new_query_error
            if self._reset_demanded or any(part and part.needs_reset for part in (self._xids, self.utilisation)):
                self._note_reset()
            elif not self._query_error:  # a GPU that now gives another error has not recovered
                self._lost = self._reset = None
        except pynvml.NVMLError_ResetRequired:  # raised when getting the handle
            self._note_reset()
        except pynvml.NVMLError_GpuIsLost:
            self._lost = self._lost or _Event(wire.GPU_EVENT_KIND_LOST, undated=not self._complete_polls)
        return _POLL_EVERY_S

    def _note_reset(self) -> None:
        self._reset = self._reset or _Event(wire.GPU_EVENT_KIND_RESET_REQUIRED, undated=not self.polls)

    def _read_all(self) -> None:
        if self._handle is None:
            self._handle = self.call(pynvml.nvmlDeviceGetHandleByIndex, self.identity.index)
            self._xids = Xids(self.name, self._handle, self._closed)
            self.utilisation = Utilisation(self.name, self._handle, self._closed)
        if not (self.identity.uuid and self.identity.pci):
            self._read_name()
        if (processes := self._query(pynvml.nvmlDeviceGetComputeRunningProcesses)) is not None:
            self.bytes_by_pid = {process.pid: process.usedGpuMemory or 0 for process in processes}
        if not self._complete_polls and (memory := self._query(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)):
            self.held_memory = memory.used > _IDLE_MEMORY_BYTES
        self._read_recovery()
        self._read_ecc()
        if self._complete_polls % _POLLS_PER_LINK_CHECK == 0:
            self._read_links(search=self._complete_polls % _POLLS_PER_LINK_SEARCH == 0)
        self._read_gauges()
        self._complete_polls += 1

    def _query(self, function: Callable[..., Any], *arguments: int) -> Any:
        """Call NVML for this GPU, and return None if it has no answer. Raise only if the GPU is lost."""
        try:
            return self.call(function, self._handle, *arguments)
        except pynvml.NVMLError_GpuIsLost:
            raise
        except pynvml.NVMLError_ResetRequired:
            self._reset_demanded = True
        except pynvml.NVMLError as error:
            if error.value not in _UNAVAILABLE:
                self._new_query_error = f"{self.name}: {error}"
        except pynvml.NVMLLibraryMismatchError:  # pynvml raises this for some functions that an old driver lacks
            pass
        return None

    def _read_name(self) -> None:
        index = self.identity.index
        if uuid := self._query(pynvml.nvmlDeviceGetUUID):
            self.identity = wire.Gpu(index=index, uuid=uuid, pci=self.identity.pci)
        if (pci := self._query(pynvml.nvmlDeviceGetPciInfo)) is not None:
            address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
            self.identity = wire.Gpu(index=index, uuid=self.identity.uuid, pci=address)

    def _read_recovery(self) -> None:
        action = self._query(_recovery_action)
        if action is None or (self._recovery and self._recovery.value == action):
            return
        event = _Event(wire.GPU_EVENT_KIND_RECOVERY_ACTION, action, undated=not self._complete_polls)
        self._recovery = event if action else None

    def _read_ecc(self) -> None:
        uncorrectable = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        count = self._query(pynvml.nvmlDeviceGetTotalEccErrors, uncorrectable, pynvml.NVML_VOLATILE_ECC)
        if count is None or count == self._ecc_count:
            return
        # A count that falls was reset, so any errors in it are new.
        event = _Event(wire.GPU_EVENT_KIND_ECC, count, undated=self._ecc_count is None)
        self._ecc, self._ecc_count = event if count else None, count

    def _read_links(self, *, search: bool) -> None:
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS) if search else sorted(self._links_seen_active):
            state = self._query(pynvml.nvmlDeviceGetNvLinkState, link)
            if state == pynvml.NVML_FEATURE_ENABLED:
                self._links_seen_active.add(link)
                self._links_down = {other: event for other, event in self._links_down.items() if other != link}
            elif state == pynvml.NVML_FEATURE_DISABLED and link in self._links_seen_active:
                self._links_down = {link: _Event(wire.GPU_EVENT_KIND_NVLINK_DOWN, link)} | self._links_down

    def _read_gauges(self) -> None:
        reasons = self._query(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # drivers before 535 have only the older name
            reasons = self._query(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        last = self._gauges
        self._gauges = wire.GpuHealth(
            sm_mhz=self._query(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            max_sm_mhz=last.max_sm_mhz or self._query(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            pcie_width=self._query(pynvml.nvmlDeviceGetCurrPcieLinkWidth),
            max_pcie_width=last.max_pcie_width or self._query(pynvml.nvmlDeviceGetMaxPcieLinkWidth),
            throttle_reasons=reasons,
        )


def _recovery_action(handle: Any) -> int:
    (answer,) = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION_FIELD])
    if answer.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(answer.nvmlReturn)
    return int(answer.value.uiVal)
