"""What NVIDIA's Xid codes, recovery actions and clock reasons mean, and how ccld describes them."""

from ..state.hardware import Gpu, GpuEvent, GpuEventKind, GpuHealth
from .wording import counted

NVLINK_XID, FALLEN_XID = 74, 79
# This Xid is not a fault. It announces that the GPU's recovery action has changed, perhaps to none.
RECOVERY_XID = 154
HARDWARE_XIDS = {
    46: "it has stopped processing",
    48: "a double-bit ECC error",
    62: "its micro-controller has halted",
    64: "a row of memory could not be remapped",
    NVLINK_XID: "an NVLink error",
    FALLEN_XID: "it has fallen off the bus",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
    119: "its system processor timed out",
    120: "its system processor failed",
    140: "an unrecovered ECC error",
}
_OTHER_XIDS = {
    **dict.fromkeys((13, 31, 43, 45), "which points at the application"),
    RECOVERY_XID: "a change of its recovery action",
}
# By NVML's numbers, which the kernel's log uses too.
_RECOVERY_ACTIONS = {
    0: "no recovery",
    1: "a reset of the GPU",
    2: "a reboot of the node",
    3: "an end to its peer-to-peer traffic",
    4: "a reset once its work is done",
    5: "a recovery of its IMEX domain",
    6: "a reset of its PCIe bus",
    7: "a reboot of the system",
}
# Only these actions prove a fault. The driver asks for the others on healthy GPUs too, such as a failed one's peers.
_RESET_ACTIONS = (1, 6)
# Until one of these is done, the host is unfit for a new job, whichever GPU is at fault.
URGENT_ACTIONS = (*_RESET_ACTIONS, 2, 3, 7)
# NVML's clock reasons that mean an unhealthy GPU: hardware slowdown, both thermal slowdowns, and the power brake.
SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80


def is_of_hardware(event: GpuEvent) -> bool:
    """Return whether a GPU event shows a hardware fault, and not an application's bug or a mere notice."""
    if event.kind is GpuEventKind.RECOVERY_ACTION:
        return event.value in _RESET_ACTIONS
    return event.kind is not GpuEventKind.XID or event.value in HARDWARE_XIDS


def is_narrow(health: GpuHealth) -> bool:
    """Return whether a GPU's PCIe link has fewer lanes than it could have."""
    return 0 < health.pcie_width < health.max_pcie_width


def spelled(event: GpuEvent) -> str:
    """Describe a GPU event, as in "Xid 79, it has fallen off the bus"."""
    if event.kind is GpuEventKind.XID:
        meaning = HARDWARE_XIDS.get(event.value) or _OTHER_XIDS.get(event.value)
        return ", ".join(filter(None, [f"Xid {event.value}", meaning]))
    return {
        GpuEventKind.ECC: counted(event.value, "uncorrectable ECC error"),
        GpuEventKind.LOST: "NVML has lost it",
        GpuEventKind.NVLINK_DOWN: f"NVLink {event.value} is down",
        GpuEventKind.RECOVERY_ACTION: f"the driver asks for {spelled_action(event.value)}",
        GpuEventKind.RESET_REQUIRED: "NVML says that it needs a reset",
    }[event.kind]


def spelled_action(action: int) -> str:
    return _RECOVERY_ACTIONS.get(action, f"recovery action {action}")


def identified(gpu: Gpu) -> str:
    """Name a GPU by its PCI address, and by its index and UUID where they are known."""
    return f"GPU{f' {gpu.number}' * (gpu.number >= 0)} ({f'{gpu.uuid}, ' * bool(gpu.uuid)}PCI {gpu.pci})"
