"""What NVML says of the GPUs, and NCCL's network steps of the links between hosts."""

import numpy as np

from ccld.simulation.timing.layout import RANKS_PER_HOST
from ccld.simulation.timing.timeline import NETWORK_BYTES_PER_SECOND
from ccld_analyzer.state.hardware import GpuHealth
from ccld_analyzer.state.vitals import Neighbour, Sent

from .truth import successors_of

_MAX_MHZ, _LOADED_MHZ, _CLOCK_SPREAD, _PCIE_WIDTH = 1980, 1755, 0.01, 16
_SOFTWARE_POWER_CAP = 0x4
_THROTTLES = (0x20, 0x8 | 0x40, 0x8 | 0x80)  # heat by software, heat by hardware, the power brake
_READ_EVERY_S = 30.0
_LINK_SPREAD = 0.03


def readings(count, fields):
    """So many rows, from fields that are columns or single values."""
    rows = np.empty((count, len(fields)))
    for place, field in enumerate(fields):
        rows[:, place] = field
    return rows


class Gpus:
    def __init__(self, scenario, job):
        self._fault, self._ranks = scenario.fault, [rank for rank in job.ranks.values() if rank.gpu]
        self._rng = np.random.default_rng([scenario.seed, 4])
        self._throttle = int(self._rng.choice(_THROTTLES))
        self._due_s, self._faulty = 0.0, False

    def report(self, now, faulty):
        if now < self._due_s and faulty == self._faulty:
            return
        self._due_s, self._faulty = now + _READ_EVERY_S, faulty
        throttled = self._fault.ranks if faulty and self._fault.kind == "throttled" else ()
        clocks_mhz = _LOADED_MHZ * (1 + self._rng.uniform(-_CLOCK_SPREAD, _CLOCK_SPREAD, len(self._ranks)))
        for rank, mhz in zip(self._ranks, clocks_mhz.tolist(), strict=True):
            reasons = _SOFTWARE_POWER_CAP
            if rank.number in throttled:
                mhz, reasons = mhz / self._fault.factor, self._throttle
            health = GpuHealth(rank.gpu, (), round(mhz), _MAX_MHZ, _PCIE_WIDTH, _PCIE_WIDTH, reasons)
            rank.hardware.gpus[rank.gpu.number : rank.gpu.number + 1] = [health]


class Links:
    """The data-parallel rings' edges. Each is busy for as long as its own rate needs, however slow the ring is."""

    def __init__(self, scenario, job, number):
        self._scenario, self._rng = scenario, np.random.default_rng([scenario.seed, 5])
        fault, successors = scenario.fault, successors_of(scenario.layout)
        crossing = successors // RANKS_PER_HOST != np.arange(scenario.ranks) // RANKS_PER_HOST
        senders = np.flatnonzero(crossing & scenario.flows)
        self._flows = job.flow_table
        for sender in senders.tolist():
            peer = job.ranks[int(successors[sender])].members[number].local_rank
            self._flows.open(job.ranks[sender], Neighbour(number, peer), 0.0, job.ranks[sender].members[number].row)
        slow = np.isin(senders, fault.ranks) | (np.isin(successors[senders], fault.ranks) & fault.both_ways)
        self._slowness = np.where(slow & (fault.kind != "nvlink"), fault.link_factor, 1.0)
        self._rates = NETWORK_BYTES_PER_SECOND * self._rng.lognormal(0, _LINK_SPREAD, len(senders))
        self._bytes, self._busy_s = 0, np.zeros(len(senders))

    def carry(self, size, faulty):
        noise = self._rng.lognormal(0, self._scenario.noise.transfer_jitter, len(self._flows))
        self._bytes += size
        self._busy_s = self._busy_s + size / self._rates * noise * (self._slowness if faulty else 1)

    def report(self, now):
        if count := len(self._flows):
            self._flows.read(np.arange(count), readings(count, Sent(now, now, self._bytes, self._busy_s, 0.0)))
