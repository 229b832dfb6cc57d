"""One GPU's state, from NVML."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from ccld_proto.v1 import telemetry_pb2 as wire

from ._poller import Poller
from ._utilisation import Utilisation
from ._xids import Xids

# Each call takes a lock in the driver that the job's own calls may want. A fault's Xid comes at once, as an event.
_LOOK_EVERY_S = 2.0
# NVLinks take a call each. This still sees one go down before a wait has become a stall.
_LOOKS_PER_LINK_CHECK = 2
# Links that have never been active, which on most GPUs is most link numbers.
_LOOKS_PER_LINK_SEARCH = 16
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, for which an older pynvml has no name. An older driver refuses the field.
_RECOVERY_ACTION_FIELD = 230
# Less than a CUDA context takes. An idle GPU shows a few MiB, apart from what the driver reserves.
_IDLE_MEMORY_BYTES = 128 << 20
_NO_SUCH_THING = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,  # a link number that this GPU does not have
)


class _Event(NamedTuple):
    at_ns: int
    kind: wire.GpuEventKind
    value: int = 0
    undated: bool = False


class Gpu:
    def __init__(self, index: int, closed: threading.Event) -> None:
        self.name = wire.Gpu(index=index)
        # The last answer stands, and so still names the processes of a GPU that is lost.
        self.bytes_by_pid: dict[int, int] = {}
        # At the first look. In a container NVML may list no process of another container, but it counts their memory.
        self.held_memory = False
        self.utilisation: Utilisation | None = None
        self._closed = closed
        self._handle: Any = None
        self._xids: Xids | None = None
        self._gauges = wire.GpuHealth()
        self._lost: _Event | None = None
        self._reset: _Event | None = None
        self._reset_demanded = False  # by a call of the look under way
        self._recovery: _Event | None = None
        self._ecc: _Event | None = None
        self._ecc_count: int | None = None
        self._links_seen_active: set[int] = set()
        self._links_down: dict[int, _Event] = {}
        self._looks = 0
        self._looked = False
        # An unexpected error in the latest whole look, and in the one under way.
        self._failure = self._failing = ""
        self._poller = Poller(f"GPU {index}", closed)
        self._poller.start(self._look)

    @property
    def heard_out(self) -> bool:
        """It has listed its processes, or is not about to."""
        return self._looked or bool(self.bytes_by_pid or self._poller.unresponsive_ns())

    @property
    def looks(self) -> int:
        return self._poller.looks

    def health(self) -> wire.GpuHealth:
        xids = self._xids.latest_ns if self._xids else {}
        events = [_Event(at_ns, wire.GPU_EVENT_KIND_XID, xid) for xid, at_ns in xids.items()]
        events += filter(None, [self._lost, self._reset, self._recovery, self._ecc, *self._links_down.values()])
        health = wire.GpuHealth(gpu=self.name, unresponsive_ns=self._poller.unresponsive_ns())
        if not health.unresponsive_ns and not self._lost:
            health.MergeFrom(self._gauges)
        now_ns = time.monotonic_ns()
        for event in sorted(events):
            health.events.add(kind=event.kind, value=event.value, age_ns=now_ns - event.at_ns, undated=event.undated)
        return health

    def trouble(self) -> str:
        if self._lost or self._poller.unresponsive_ns():  # findings about the GPU, and no failure to collect
            return ""
        return self._poller.trouble() or self._failure or (self._xids.trouble() if self._xids else "")

    def _look(self) -> float:
        first = not self._looked
        try:
            self._failing, self._reset_demanded = "", False
            self._ask_all()
            self._failure = self._failing
            if self._reset_demanded or any(part and part.needs_reset for part in (self._xids, self.utilisation)):
                self._note_reset(undated=first)
            elif not self._failure:  # a GPU that trades one error for another has not come back
                self._lost = self._reset = None
        except pynvml.NVMLError_ResetRequired:  # in place of a handle
            self._note_reset(undated=first)
        except pynvml.NVMLError_GpuIsLost:
            self._lost = self._lost or _Event(time.monotonic_ns(), wire.GPU_EVENT_KIND_LOST, undated=not self._looks)
        finally:
            self._looked = True
        return _LOOK_EVERY_S

    def _note_reset(self, *, undated: bool) -> None:
        self._reset = self._reset or _Event(time.monotonic_ns(), wire.GPU_EVENT_KIND_RESET_REQUIRED, undated=undated)

    def _ask_all(self) -> None:
        if self._handle is None:
            self._handle = self._poller.ask(pynvml.nvmlDeviceGetHandleByIndex, self.name.index)
            self._xids = Xids(self._poller.name, self._handle, self._closed)
            self.utilisation = Utilisation(self._poller.name, self._handle, self._closed)
        if not (self.name.uuid and self.name.pci):
            self._ask_name()
        if (processes := self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses)) is not None:
            self.bytes_by_pid = {process.pid: process.usedGpuMemory or 0 for process in processes}
        if not self._looks and (memory := self._ask(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)) is not None:
            self.held_memory = memory.used > _IDLE_MEMORY_BYTES
        self._ask_recovery()
        self._ask_ecc()
        if self._looks % _LOOKS_PER_LINK_CHECK == 0:
            self._ask_links(search=self._looks % _LOOKS_PER_LINK_SEARCH == 0)
        self._ask_gauges()
        self._looks += 1

    def _ask(self, call: Callable[..., Any], *arguments: int) -> Any:
        """None where NVML cannot say. Only a lost GPU ends the look."""
        try:
            return self._poller.ask(call, self._handle, *arguments)
        except pynvml.NVMLError_GpuIsLost:
            raise
        except pynvml.NVMLError_ResetRequired:
            self._reset_demanded = True
        except pynvml.NVMLError as error:
            if error.value not in _NO_SUCH_THING:
                self._failing = f"{self._poller.name}: {error}"
        except pynvml.NVMLLibraryMismatchError:  # pynvml's word for some functions that an old driver lacks
            pass
        return None

    def _ask_name(self) -> None:
        index = self.name.index
        if uuid := self._ask(pynvml.nvmlDeviceGetUUID):
            self.name = wire.Gpu(index=index, uuid=uuid, pci=self.name.pci)
        if (pci := self._ask(pynvml.nvmlDeviceGetPciInfo)) is not None:
            address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
            self.name = wire.Gpu(index=index, uuid=self.name.uuid, pci=address)

    def _ask_recovery(self) -> None:
        action = self._ask(_recovery_action)
        if action is None or (self._recovery and self._recovery.value == action):
            return
        event = _Event(time.monotonic_ns(), wire.GPU_EVENT_KIND_RECOVERY_ACTION, action, undated=not self._looks)
        self._recovery = event if action else None

    def _ask_ecc(self) -> None:
        uncorrectable = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        count = self._ask(pynvml.nvmlDeviceGetTotalEccErrors, uncorrectable, pynvml.NVML_VOLATILE_ECC)
        if count is None or count == self._ecc_count:
            return
        # A count that falls was cleared, and what remains of it is new.
        event = _Event(time.monotonic_ns(), wire.GPU_EVENT_KIND_ECC, count, undated=self._ecc_count is None)
        self._ecc, self._ecc_count = event if count else None, count

    def _ask_links(self, *, search: bool) -> None:
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS) if search else sorted(self._links_seen_active):
            state = self._ask(pynvml.nvmlDeviceGetNvLinkState, link)
            if state == pynvml.NVML_FEATURE_ENABLED:
                self._links_seen_active.add(link)
                self._links_down = {other: event for other, event in self._links_down.items() if other != link}
            elif state == pynvml.NVML_FEATURE_DISABLED and link in self._links_seen_active:
                event = _Event(time.monotonic_ns(), wire.GPU_EVENT_KIND_NVLINK_DOWN, link)
                self._links_down = {link: event} | self._links_down

    def _ask_gauges(self) -> None:
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # drivers before 535 have only the older name
            reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        last = self._gauges
        self._gauges = wire.GpuHealth(
            sm_mhz=self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            max_sm_mhz=last.max_sm_mhz or self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            pcie_width=self._ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth),
            max_pcie_width=last.max_pcie_width or self._ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth),
            throttle_reasons=reasons,
        )


def _recovery_action(handle: Any) -> int:
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION_FIELD])
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(field.nvmlReturn)
    return int(field.value.uiVal)
