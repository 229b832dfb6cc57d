"""The GPUs that NVML lists, and which of them each process uses."""

import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path

import pynvml

from ccld_proto.v1 import telemetry_pb2 as wire

from ._gpu import Gpu
from ._poller import Poller
from ._utilisation import Use

_LIST_EVERY_S = 2.0
# Each costs up to three threads, and the count is the driver's word.
_MOST_GPUS = 64
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.0")


class Nvml:
    def __init__(self, sysfs: Path, closed: threading.Event) -> None:
        self._driver, self._closed = sysfs / "bus/pci/drivers/nvidia", closed
        self._initialised = False
        self.expected = False  # the node has NVIDIA's driver, so NVML should work
        self._gpus: tuple[Gpu, ...] = ()
        self._addresses: frozenset[str] = frozenset()
        self._poller = Poller("NVML", closed)
        self._poller.start(self._list)

    def gpus(self) -> list[wire.GpuHealth]:
        gpus = [gpu.health() for gpu in self._gpus]
        # NVML will not name a GPU that was lost before it was asked. It is the one that the driver has besides.
        unnamed = [health.gpu for health in gpus if not health.gpu.pci]
        spare = self._addresses - {health.gpu.pci for health in gpus}
        if len(unnamed) == len(spare) == 1 and len(self._addresses) == len(gpus):
            (unnamed[0].pci,) = spare
        return gpus

    def gpus_by_pid(self) -> dict[int, wire.Gpu]:
        gpus = self._gpus
        if not all(gpu.heard_out for gpu in gpus):  # the first to answer may hold only stray contexts
            return {}
        uses: dict[int, list[tuple[int, wire.Gpu]]] = {}
        for gpu in gpus:
            for pid, used_bytes in gpu.bytes_by_pid.items():
                uses.setdefault(pid, []).append((used_bytes, gpu.name))
        main = {}
        for pid, used in uses.items():
            # Ranks often leave a stray context on GPU 0. Their own GPU holds more, and a tie names none.
            used.sort(key=lambda use: -use[0])
            if len(used) == 1 or used[0][0] > used[1][0]:
                main[pid] = used[0][1]
        return main

    def follow_use(self, surveys: Mapping[int, float]) -> dict[int, Use]:
        main = self.gpus_by_pid() if surveys else {}
        uses = {}
        for gpu in self._gpus:
            if gpu.utilisation is None:
                continue
            # A process whose main GPU is another has only a stray context here, which runs nothing.
            users = [pid for pid in gpu.bytes_by_pid if pid not in main or main[pid].index == gpu.name.index]
            if len(users) == 1 and users[0] in main and users[0] in surveys:
                uses[users[0]] = gpu.utilisation.follow(surveys[users[0]])
            else:
                gpu.utilisation.stop()
        return uses

    def in_use(self) -> list[int]:
        return [gpu.name.index for gpu in self._gpus if gpu.bytes_by_pid or gpu.held_memory]

    def looks(self) -> int:
        return min([self._poller.looks, *(gpu.looks for gpu in self._gpus)])

    def troubles(self) -> list[str]:
        return [self._poller.trouble(), *(gpu.trouble() for gpu in self._gpus)]

    def _list(self) -> float:
        if not self._initialised:
            self.expected = self._poller.ask(os.path.isdir, self._driver)
            self._poller.ask(pynvml.nvmlInit)
            self._initialised = self.expected = True
        count = min(self._poller.ask(pynvml.nvmlDeviceGetCount), _MOST_GPUS)
        # A GPU that drops out of the count stays: it is the one of interest.
        if count > len(self._gpus):
            self._addresses = self._poller.ask(_bound_addresses, self._driver)
            self._gpus += tuple(Gpu(index, self._closed) for index in range(len(self._gpus), count))
        return _LIST_EVERY_S


def _bound_addresses(driver: Path) -> frozenset[str]:
    try:
        return frozenset(filter(_PCI_ADDRESS.fullmatch, os.listdir(driver)))
    except OSError:
        return frozenset()
