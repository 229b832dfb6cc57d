"""The node's hardware, as an analyzer would know it from an agent."""

from typing import Any, NamedTuple

from ccld_analyzer.ingest.answers import apply_hardware
from ccld_analyzer.state.hardware import Hardware
from ccld_proto.v1 import telemetry_pb2 as wire

from ._child import ask

# Without persistence mode, NVML's start wakes each GPU in turn, which takes seconds.
PATIENCE_S = 20.0
# For the interpreter to start on a busy node.
_START_S = 10.0


class Survey(NamedTuple):
    hardware: Hardware
    mishap: str = ""  # why there is nothing in it
    in_use: frozenset[int] = frozenset()  # GPUs that have a compute process
    no_library: bool = False
    no_driver: bool = False
    expected: bool = False  # NVML has started, or sysfs has NVIDIA's driver or one of its GPUs


def survey() -> Survey:
    facts, mishap = ask("collectors", PATIENCE_S + _START_S, PATIENCE_S)
    if "snapshot" not in facts:
        return Survey(Hardware(), mishap or "ended without an answer")
    return survey_of(facts)


def survey_of(facts: dict[str, Any]) -> Survey:
    hardware = Hardware()
    apply_hardware(hardware, wire.Hardware.FromString(bytes.fromhex(facts.pop("snapshot"))), now=0.0)
    return Survey(hardware, in_use=frozenset(facts.pop("in_use")), **facts)
