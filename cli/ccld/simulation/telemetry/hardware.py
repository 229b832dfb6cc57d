"""The readings of NVML and of InfiniBand's sysfs on one simulated host."""

import numpy as np

from ccld_analyzer.schema.verdicts import Verdict
from ccld_proto.v1 import telemetry_pb2 as wire

from ..cluster.state import Cluster
from .identities import Launch

MAX_MHZ, LOADED_MHZ, CLOCK_SPREAD, PCIE_WIDTH = 1980, 1755, 0.01, 16
SOFTWARE_POWER_CAP = 0x4
THROTTLES = (0x20, 0x8 | 0x40, 0x8 | 0x80)  # heat by software, heat by hardware, the power brake
FALLEN_OFF_THE_BUS = 79  # an Xid


def healthy_hardware(launch: Launch, ranks: range, rng: np.random.Generator) -> wire.Hardware:
    hardware = wire.Hardware(collectors=[wire.CollectorHealth(name=name) for name in ("nvml", "infiniband")])
    for index, rank in enumerate(ranks):
        hardware.ports.add(name=f"mlx5_{index}:1", state="ACTIVE")
        hardware.gpus.add(
            gpu=launch.gpu(rank),
            sm_mhz=round(LOADED_MHZ * (1 + rng.uniform(-CLOCK_SPREAD, CLOCK_SPREAD))),
            max_sm_mhz=MAX_MHZ,
            pcie_width=PCIE_WIDTH,
            max_pcie_width=PCIE_WIDTH,
            throttle_reasons=SOFTWARE_POWER_CAP,
        )
    return hardware


def failed_hardware(healthy: wire.Hardware, ranks: range, cluster: Cluster, now: float) -> wire.Hardware | None:
    """Return a host's readings with the injected fault in them, or None if the fault does not show there now."""
    injection = cluster.active_fault(now, Verdict.GPU_FAULT, Verdict.DEAD_LINK, Verdict.THROTTLED)
    if injection is None or injection.culprit not in ranks:
        return None
    hardware, index, age_ns = wire.Hardware(), injection.culprit - ranks.start, int((now - cluster.onset_s) * 1e9)
    hardware.CopyFrom(healthy)
    gpu, port = hardware.gpus[index], hardware.ports[index]
    if injection.verdict is Verdict.GPU_FAULT:
        gpu.events.add(kind=wire.GPU_EVENT_KIND_XID, value=FALLEN_OFF_THE_BUS, age_ns=age_ns)
    elif injection.verdict is Verdict.DEAD_LINK:
        port.state, port.down_ns = "DOWN", age_ns
    else:
        gpu.sm_mhz = round(gpu.sm_mhz / cluster.scenario.fault.factor)
        gpu.throttle_reasons = THROTTLES[cluster.scenario.seed % len(THROTTLES)]
    return hardware
