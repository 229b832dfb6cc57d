"""Receives one GPU's Xid errors, the driver's fault codes, as NVML events."""

import threading
import time
from typing import Any

import pynvml

from .poller import Poller

# An event ends the wait at once. This only bounds how long the thread outlives `close`.
_WAIT_MS = 2000
# Pauses between waits, so that neither a storm of events nor a wait that returns early takes a whole core.
_PAUSE_S = 0.002
_PAUSE_AFTER_TIMEOUT_S = 0.1
# A reset takes longer than this, so few Xids can come before the next try.
_PAUSE_UNTIL_RESET_S = 2.0
# Distinct Xids kept. A repeat only updates its own entry, so a storm of one Xid cannot push out another.
_MAX_XIDS = 32


class Xids(Poller):
    """Waits for Xids on its own thread, because the Xid that explains a blocked call arrives during that call."""

    def __init__(self, gpu: str, handle: Any, closed: threading.Event) -> None:
        super().__init__(f"Xids of {gpu}", self._receive, closed)
        self.latest_ns: dict[int, int] = {}  # by Xid, when it last came
        self.needs_reset = False  # according to the latest attempt to subscribe
        self._handle = handle
        self._events: Any = None
        self.start()

    def _receive(self) -> float | None:
        if self._events is None:
            try:
                if not self._subscribe():
                    return None
            except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
                return None
            except pynvml.NVMLError_ResetRequired:
                self.needs_reset = True
                return _PAUSE_UNTIL_RESET_S
            self.needs_reset = False
        try:
            # This fails if any GPU is lost, so its errors say nothing about this one.
            event = pynvml.nvmlEventSetWait_v2(self._events, _WAIT_MS)
        except (pynvml.NVMLError_Timeout, pynvml.NVMLError_GpuIsLost):
            return _PAUSE_AFTER_TIMEOUT_S
        if event.eventType == pynvml.nvmlEventTypeXidCriticalError:
            others = [(xid, at_ns) for xid, at_ns in self.latest_ns.items() if xid != event.eventData]
            self.latest_ns = dict([*others, (event.eventData, time.monotonic_ns())][-_MAX_XIDS:])
        return _PAUSE_S

    def _subscribe(self) -> bool:
        wanted = pynvml.nvmlEventTypeXidCriticalError
        if not self.call(pynvml.nvmlDeviceGetSupportedEventTypes, self._handle) & wanted:
            return False
        events = self.call(pynvml.nvmlEventSetCreate)
        try:
            self.call(pynvml.nvmlDeviceRegisterEvents, self._handle, wanted, events)
        except pynvml.NVMLError:  # which can leave the set in an undefined state
            self.call(pynvml.nvmlEventSetFree, events)
            raise
        self._events = events
        return True
