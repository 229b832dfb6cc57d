"""Checks the health of the GPUs, by the same rules as the analyzer."""

import os
from collections.abc import Iterator
from dataclasses import replace

from ccld_analyzer.diagnosis.gpu_events import SLOWDOWNS, URGENT_ACTIONS, identified, is_narrow, is_of_hardware, spelled
from ccld_analyzer.diagnosis.slow.throttling import MIN_CLOCK_DROP, describe_throttle_reasons
from ccld_analyzer.state.hardware import GpuEventKind, GpuHealth

from ..output.messages import counted
from .result import Result, failed, ok, skipped, together, warning
from .survey import READ_TIMEOUT_S, Survey

_RESET = "Drain this host, keep the output of `nvidia-bug-report.sh`, and reset the GPU or reboot."
_RECOVER = "Drain this host, keep the output of `nvidia-bug-report.sh`, and do the recovery that the driver asks for."
_COOL = "Drain this host, and check that GPU's cooling and power supply. `nvidia-smi -q -d PERFORMANCE` shows more."
_DRIVER = "See what `nvidia-smi` and `dmesg` say. Load NVIDIA's driver, or reboot if it is stuck or was just upgraded."
_LIBRARY = "Install the driver's libnvidia-ml.so.1. Start a container with --gpus all and the `utility` capability."


def check_gpus(survey: Survey) -> Result:
    gpus, error = survey.hardware.gpus, survey.hardware.errors.get("nvml")
    if survey.failure:
        return failed(f"The process that reads the GPUs {survey.failure}.", _DRIVER)
    if not gpus:
        return _without_gpus(survey, error)
    problems = {health: list(_problems(health)) for health in gpus}
    results = [result for found in problems.values() for result in found]
    if error:
        results.append(warning(f"Some readings are missing ({error}).", "See what `nvidia-smi -q` and `dmesg` say."))
    if healthy := [health for health, found in problems.items() if not found]:
        in_use = sum(health.gpu.number in survey.in_use for health in healthy)
        results.append(ok(f"{counted(len(healthy), 'GPU')} with no fault{f', {in_use} in use' * bool(in_use)}."))
    return together(results)


def gpu_faults(survey: Survey) -> list[str]:
    """List the GPU faults that NVML reports. A GPU that merely does not answer is not counted as faulty."""
    results = [result for health in survey.hardware.gpus for result in _problems(replace(health, unresponsive=False))]
    return [seen for result in results if result.status == "failed" for seen in result.seen]


def free_gpus(survey: Survey) -> list[str] | None:
    """Return the UUIDs of the idle, healthy GPUs, or None if any GPU may be used.

    Only these get a test launch, because a CUDA context takes memory that a running job may need.
    """
    gpus = survey.hardware.gpus
    if not gpus:
        return [] if check_gpus(survey).status == "failed" else None
    free = [one.gpu.uuid for one in gpus if not (one.gpu.number in survey.in_use or one.events or one.unresponsive)]
    return None if len(free) == len(gpus) else free


def _without_gpus(survey: Survey, error: str | None) -> Result:
    if error is None:
        return skipped("NVML lists no GPU.")
    if not survey.expected and (survey.no_library or survey.no_driver):
        return skipped("This node has no NVIDIA GPU or driver.")
    if not survey.no_library:
        return failed(f"No GPU can be read ({error}).", _DRIVER)
    # A container sees its host's sysfs even if it was not meant to have GPUs, so only the device file proves a fault.
    severity = failed if os.path.exists("/dev/nvidiactl") else warning
    return severity("The host has an NVIDIA GPU or driver, but NVML's library is not found.", _LIBRARY)


def _problems(health: GpuHealth) -> Iterator[Result]:
    gpu = identified(health.gpu) if health.gpu.pci else f"GPU {health.gpu.number} ({health.gpu.uuid or 'no UUID'})"
    if health.unresponsive:
        yield failed(f"{gpu}: NVML did not answer within {READ_TIMEOUT_S:g} s.", _RESET)
    for event in health.events:
        seen = f"{gpu}: {spelled(event)}."
        if event.kind is GpuEventKind.RECOVERY_ACTION:
            yield (failed if event.value in URGENT_ACTIONS else warning)(seen, _RECOVER)
        else:
            yield failed(seen, _RESET) if is_of_hardware(event) else warning(seen, "See `dmesg` for the Xid's process.")
    if reasons := describe_throttle_reasons(health.throttle_reasons & SLOWDOWNS):
        clocks = f"{health.sm_mhz} of {health.max_sm_mhz} MHz"
        if not (health.sm_mhz and health.max_sm_mhz):
            yield failed(f"{gpu} is throttled by {reasons}.", _COOL)
        elif 1 - health.sm_mhz / health.max_sm_mhz >= MIN_CLOCK_DROP:
            yield failed(f"{gpu} is throttled to {clocks} by {reasons}.", _COOL)
        else:
            yield warning(f"{gpu} reports {reasons}, but runs at {clocks}.", "Check that GPU's cooling and power.")
    if is_narrow(health):
        yield warning(
            f"{gpu} has a PCIe link width of x{health.pcie_width} instead of x{health.max_pcie_width}.",
            "An idle GPU may narrow its link. If it stays narrow under load, reseat the GPU or its riser.",
        )
