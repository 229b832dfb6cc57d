"""Reads the node's GPUs and ports with the agent's collectors, into the same form that the analyzer uses."""

from typing import Any, NamedTuple

from ccld_analyzer.ingest.answers import apply_hardware
from ccld_analyzer.state.hardware import Hardware
from ccld_proto.v1 import telemetry_pb2 as wire

from .child import ask

# Without persistence mode, initializing NVML wakes each GPU in turn, which takes seconds.
READ_TIMEOUT_S = 20.0
# Extra time for Python to start on a busy node.
_START_S = 10.0


class Survey(NamedTuple):
    """One reading of the node's hardware."""

    hardware: Hardware
    failure: str = ""  # why the hardware could not be read; empty if it was
    in_use: frozenset[int] = frozenset()  # GPUs that have a compute process
    no_library: bool = False
    no_driver: bool = False
    expected: bool = False  # the node should have GPUs: NVML started, or sysfs shows NVIDIA's driver or GPU


def survey() -> Survey:
    facts, failure = ask("collectors", READ_TIMEOUT_S + _START_S, READ_TIMEOUT_S)
    if "snapshot" not in facts:
        return Survey(Hardware(), failure or "ended without an answer")
    return survey_of(facts)


def survey_of(facts: dict[str, Any]) -> Survey:
    hardware = Hardware()
    apply_hardware(hardware, wire.Hardware.FromString(bytes.fromhex(facts.pop("snapshot"))), now=0.0)
    return Survey(hardware, in_use=frozenset(facts.pop("in_use")), **facts)
