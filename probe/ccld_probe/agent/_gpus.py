"""Which GPU each process uses, from NVML."""

import logging
import threading

import pynvml

from ccld_proto.v1.telemetry_pb2 import Gpu

_log = logging.getLogger("ccld.agent")
_REFRESH_S = 2.0


class Gpus:
    """Asks on a thread of its own, because NVML can block for ever on the very GPU that has failed."""

    def __init__(self) -> None:
        self.by_pid: dict[int, Gpu] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="ccld-nvml", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            _log.info("GPUs will not be named, because NVML is not available: %s", error)
            return
        while not self._closed.is_set():
            try:
                self.by_pid = _main_gpus()
            except pynvml.NVMLError as error:  # the last whole answer stands, and still names a GPU that is lost
                _log.debug("NVML did not list the GPUs: %s", error)
            self._closed.wait(_REFRESH_S)


def _main_gpus() -> dict[int, Gpu]:
    uses: dict[int, list[tuple[int, Gpu]]] = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        device = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci = pynvml.nvmlDeviceGetPciInfo(device)
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        gpu = Gpu(uuid=pynvml.nvmlDeviceGetUUID(device), index=index, pci=address)
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(device):
            uses.setdefault(process.pid, []).append((process.usedGpuMemory or 0, gpu))
    main = {}
    for pid, used in uses.items():
        # Ranks often leave a stray context on GPU 0. Their own GPU holds more, and a tie names none.
        used.sort(key=lambda use: -use[0])
        if len(used) == 1 or used[0][0] > used[1][0]:
            main[pid] = used[0][1]
    return main
