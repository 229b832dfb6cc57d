"""Checks the health of the node's InfiniBand and RoCE ports."""

import math
import os

from ccld_analyzer.state.hardware import Port
from ccld_probe.agent.collectors.infiniband import UP

from ..output.messages import counted
from .result import Result, failed, ok, skipped, together, warning
from .survey import Survey

_CABLE = (
    "Check the cable, the switch's port and the subnet manager; `ibstat` shows more. If the port is unused, "
    "leave it out with NCCL_IB_HCA, or all of them with NCCL_IB_DISABLE=1."
)


def check_ports(survey: Survey) -> Result:
    if survey.failure:
        return skipped("The ports were not read, because the process that reads the hardware failed.")
    if os.environ.get("NCCL_IB_DISABLE") == "1":
        return skipped("NCCL_IB_DISABLE=1, so NCCL uses no InfiniBand or RoCE port.")
    choice, results = os.environ.get("NCCL_IB_HCA", ""), []
    ports = [port for port in survey.hardware.ports if _is_chosen(port, choice)]
    active = [port for port in ports if port.state in UP]
    for port in ports:
        if port not in active:
            # A port that was never active may just be unused. It fails only if it is named, or if no port is active.
            severity = failed if not active or _is_named(port, choice) or port.down_at > -math.inf else warning
            results.append(severity(f"Port {port.name} is {port.state}.", _CABLE))
        elif port.errors:
            errors = ", ".join(f"{name} +{count}" for name, count in port.errors)
            results.append(warning(f"Port {port.name} has new errors: {errors}.", "Check its cable."))
    if error := survey.hardware.errors.get("infiniband"):
        results.append(
            failed(f"A port cannot be read ({error}).", "See what `dmesg` says about the adapter, or reboot.")
        )
    if active:
        results.append(ok(f"{counted(len(active), 'active port')}: {', '.join(port.name for port in active)}."))
    if results:
        return together(results)
    if survey.hardware.ports:
        return warning(f"NCCL_IB_HCA={choice} matches none of this node's ports.", "Give it names that `ibstat` lists.")
    return skipped("This node has no InfiniBand or RoCE port.")


def port_faults(survey: Survey) -> list[str]:
    """List the ports that are known to be in use and have no link.

    Any other port that is down may just be unused. A port in INIT or ARMED has a link and is waiting for the subnet
    manager, which affects all nodes and is not this node's fault.
    """
    if os.environ.get("NCCL_IB_DISABLE") == "1":
        return []
    choice = os.environ.get("NCCL_IB_HCA", "")
    down = [port for port in survey.hardware.ports if port.state == "DOWN" and _is_chosen(port, choice)]
    return [f"Port {port.name} is DOWN." for port in down if _is_named(port, choice) or port.down_at > -math.inf]


def _is_named(port: Port, choice: str) -> bool:
    """Return whether `choice`, the value of NCCL_IB_HCA, selects this port by its device's full name."""
    return choice.lstrip("=,")[:1] not in ("", "^") and _is_chosen(port, f"={choice}")


def _is_chosen(port: Port, choice: str) -> bool:
    """Return whether NCCL would use this port, if NCCL_IB_HCA has the value `choice`.

    The value is a list of DEVICE[:PORT]. A leading `^` excludes them, and `=` matches full names instead of prefixes.
    """
    exact = choice.removeprefix("^").startswith("=")
    entries = [(*entry.split(":"), "")[:2] for entry in choice.lstrip("^=").split(",") if entry]
    device, _, number = port.name.rpartition(":")
    listed = any((device == name if exact else device.startswith(name)) and at in ("", number) for name, at in entries)
    return not entries or listed != choice.startswith("^")
