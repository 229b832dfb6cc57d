"""Collects the GPUs that NVML lists, and works out which GPU each process uses."""

import os
import re
import threading
from collections.abc import Collection, Mapping
from pathlib import Path

import pynvml

from ccld_proto.v1 import telemetry_pb2 as wire

from .collector import Readings
from .gpu import Gpu
from .utilisation import Use

# Each GPU costs up to three threads, and a broken driver may report any count.
_MAX_GPUS = 64
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.0")


class Nvml:
    name, period_s = "nvml", 2.0

    def __init__(self, sysfs: Path, closed: threading.Event) -> None:
        self._driver, self._closed = sysfs / "bus/pci/drivers/nvidia", closed
        self._initialised = False
        self.expected = False  # the host has NVIDIA's driver, so NVML should work
        self._gpus: tuple[Gpu, ...] = ()
        self._addresses: frozenset[str] = frozenset()

    def gpus(self) -> list[wire.GpuHealth]:
        gpus = [gpu.health() for gpu in self._gpus]
        # NVML cannot identify a GPU that was lost before the first poll. Use the driver's one unclaimed address.
        unnamed = [health.gpu for health in gpus if not health.gpu.pci]
        spare = self._addresses - {health.gpu.pci for health in gpus}
        if len(unnamed) == len(spare) == 1 and len(self._addresses) == len(gpus):
            (unnamed[0].pci,) = spare
        return gpus

    def gpus_by_pid(self) -> dict[int, wire.Gpu]:
        gpus = self._gpus
        if not all(gpu.processes_known for gpu in gpus):  # the first GPU to answer may hold only stray contexts
            return {}
        uses: dict[int, list[tuple[int, wire.Gpu]]] = {}
        for gpu in gpus:
            for pid, used_bytes in gpu.bytes_by_pid.items():
                uses.setdefault(pid, []).append((used_bytes, gpu.identity))
        main = {}
        for pid, used in uses.items():
            # Ranks often leave a stray context on GPU 0. Choose the GPU with the most memory, and none on a tie.
            used.sort(key=lambda use: -use[0])
            if len(used) == 1 or used[0][0] > used[1][0]:
                main[pid] = used[0][1]
        return main

    def watch_use(self, surveys: Mapping[int, float]) -> dict[int, Use]:
        """Sample and return the GPU use of each pid that has a GPU to itself, given when each pid's survey began."""
        main = self.gpus_by_pid() if surveys else {}
        uses = {}
        for gpu in self._gpus:
            if gpu.utilisation is None:
                continue
            # A process whose main GPU is another has only a stray context here, which runs nothing.
            users = [pid for pid in gpu.bytes_by_pid if pid not in main or main[pid].index == gpu.identity.index]
            if len(users) == 1 and users[0] in main and users[0] in surveys:
                uses[users[0]] = gpu.utilisation.watch(surveys[users[0]])
            else:
                gpu.utilisation.stop()
        return uses

    def in_use(self) -> list[int]:
        """Return the indices of the GPUs that have a compute process, or had memory in use at the first poll."""
        return [gpu.identity.index for gpu in self._gpus if gpu.bytes_by_pid or gpu.held_memory]

    def collect(self, pids: Collection[int]) -> Readings:
        if not self._initialised:
            self.expected = os.path.isdir(self._driver)
            pynvml.nvmlInit()
            self._initialised = self.expected = True
        count = min(pynvml.nvmlDeviceGetCount(), _MAX_GPUS)
        # Keep a GPU that drops out of the count, since that is the one which has failed.
        if count > len(self._gpus):
            self._addresses = _bound_addresses(self._driver)
            self._gpus += tuple(Gpu(index, self._closed) for index in range(len(self._gpus), count))
        return Readings(devices=self._gpus)


def _bound_addresses(driver: Path) -> frozenset[str]:
    try:
        return frozenset(filter(_PCI_ADDRESS.fullmatch, os.listdir(driver)))
    except OSError:
        return frozenset()
