"""The hardware collectors, in a process of their own so that the real pynvml loads the NVML stand-in."""

import contextlib
import os
import pickle
import subprocess
import sys

import pytest

from ccld.check.gpus import free_gpus
from ccld.check.survey import survey
from ccld_proto.v1 import telemetry_pb2 as wire
from support.gpus import Gpus
from support.infiniband import Ports
from support.lab import TIMEOUT_S, wait_for

XID, ECC, LOST = wire.GPU_EVENT_KIND_XID, wire.GPU_EVENT_KIND_ECC, wire.GPU_EVENT_KIND_LOST
NVLINK_DOWN = wire.GPU_EVENT_KIND_NVLINK_DOWN
RECOVERY, RESET = wire.GPU_EVENT_KIND_RECOVERY_ACTION, wire.GPU_EVENT_KIND_RESET_REQUIRED
NOT_SUPPORTED, DRIVER_NOT_LOADED, FUNCTION_NOT_FOUND, RESET_REQUIRED, UNKNOWN = 3, 9, 13, 16, 999

# Answers each line with what it sees, and leaves when its input ends.
COLLECTOR = """
import logging, pickle, sys, threading
from ccld_probe.agent.collectors.registry import Collectors

logging.basicConfig(level=logging.WARNING)
collectors = Collectors()
for _ in sys.stdin:
    places = {pid: gpu.uuid for pid, gpu in collectors.nvml.gpus_by_pid().items()}
    pickle.dump((collectors.hardware().SerializeToString(), places, threading.active_count()), sys.stdout.buffer)
    sys.stdout.flush()
collectors.close()
"""


class Collector:
    def __init__(self, process):
        self._process = process

    def look(self):
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        snapshot, self.places, self.threads = pickle.load(self._process.stdout)
        self.seen = wire.Hardware.FromString(snapshot)
        self.gpus = {health.gpu.index: health for health in self.seen.gpus}
        self.ports = {port.name: port for port in self.seen.ports}
        self.errors = {health.name: health.error for health in self.seen.collectors}

    def until(self, condition):
        wait_for(lambda: self.look() or condition(), lambda: f"{self.seen}{self.places}")

    def events(self, gpu):
        events = self.gpus[gpu].events if gpu in self.gpus else []
        return [(event.kind, event.value, *["undated"] * event.undated) for event in events]


@contextlib.contextmanager
def collecting(**variables):
    """Whatever state it is left in, it must exit by itself and without a warning."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", COLLECTOR], env=os.environ | variables, **pipes) as process:
        try:
            yield Collector(process)
            assert (process.communicate(timeout=TIMEOUT_S)[1], process.returncode) == (b"", 0)
        finally:
            process.kill()


@pytest.fixture
def gpus(tmp_path, library_dir):
    return Gpus(tmp_path, library_dir, 4)


@pytest.fixture
def ports(tmp_path):
    return Ports(tmp_path / "sys")


def test_a_gpu_whose_memory_an_unlisted_process_holds_takes_no_launch(gpus, monkeypatch):
    gpus.set(0, used_bytes=70 << 30)
    gpus.set(1, used_bytes=4 << 20)
    for name, value in gpus.variables.items():
        monkeypatch.setenv(name, value)
    assert free_gpus(survey()) == [gpus.uuid(number) for number in (1, 2, 3)]


def test_readings_and_the_gpu_of_each_process(gpus):
    gpus.set(1, sm_mhz=345, throttle_reasons=0x48, pcie_width=4)
    gpus.place(11, 1)
    gpus.place(11, 0, used_bytes=1 << 20)  # a stray context
    gpus.place(12, 2)
    gpus.place(12, 3)
    with collecting(**gpus.variables) as node:
        node.until(lambda: node.places and all(health.sm_mhz for health in node.seen.gpus))
        assert node.places == {11: gpus.uuid(1)}
        assert node.gpus[1] == wire.GpuHealth(
            gpu=wire.Gpu(uuid=gpus.uuid(1), index=1, pci="0000:3b:00.0"),
            sm_mhz=345,
            max_sm_mhz=1980,
            pcie_width=4,
            max_pcie_width=16,
            throttle_reasons=0x48,
        )
        assert node.errors["nvml"] == ""

        gpus.evict(11, 0)
        gpus.evict(11, 1)
        gpus.evict(12, 2)
        gpus.set(1, sm_mhz=1980, throttle_reasons=0)
        node.until(lambda: node.places == {12: gpus.uuid(3)} and node.gpus[1].sm_mhz == 1980)
        assert node.gpus[1].throttle_reasons == 0


def test_xids_are_listed_in_order_and_a_storm_of_one_hides_no_other(gpus):
    gpus.xid(0, 48)  # before the agent
    with collecting(**gpus.variables) as node:
        gpus.wait_until_watched()
        gpus.xid(1, 13, 79, *[13] * 100, 154)
        gpus.xid(2, *range(1, 101))
        node.until(lambda: (XID, 154) in node.events(1) and (XID, 100) in node.events(2))
        assert node.events(1) == [(XID, 79), (XID, 13), (XID, 154)]
        assert node.events(2) == [(XID, xid) for xid in range(69, 101)]
        assert node.events(0) == node.events(3) == []
        age_ns = node.gpus[1].events[0].age_ns
        node.look()
        assert node.gpus[1].events[0].age_ns > age_ns


def test_ecc_errors_and_dead_nvlinks_are_changes_from_the_first_look(gpus):
    gpus.set(0, ecc=3, nvlinks="1100")
    gpus.set(1, ecc=3)
    with collecting(**gpus.variables) as node:
        gpus.wait_until_watched()
        gpus.set(1, ecc=4)
        gpus.set(2, ecc=1)
        gpus.set(3, nvlinks="1101")
        changes = [[(ECC, 4)], [(ECC, 1)], [(NVLINK_DOWN, 2)]]
        node.until(lambda: [node.events(gpu) for gpu in (1, 2, 3)] == changes)
        assert node.events(0) == [(ECC, 3, "undated")]

        gpus.set(2, ecc=0)
        gpus.set(3, nvlinks="1111")
        node.until(lambda: node.events(2) == node.events(3) == [])
        assert node.events(1) == [(ECC, 4)]


def test_a_recovery_action_is_listed_while_it_holds_and_an_old_driver_has_none(gpus):
    gpus.set(0, recovery=4)
    gpus.set(2, recovery=None)
    gpus.set(3, nvmlDeviceGetFieldValues=FUNCTION_NOT_FOUND)
    with collecting(**gpus.variables) as node:
        gpus.wait_until_watched()
        gpus.set(1, recovery=3)
        node.until(lambda: node.events(1))
        assert [node.events(gpu) for gpu in range(4)] == [[(RECOVERY, 4, "undated")], [(RECOVERY, 3)], [], []]
        gpus.set(0, recovery=0)
        gpus.set(1, recovery=1)
        node.until(lambda: [node.events(gpu) for gpu in range(4)] == [[], [(RECOVERY, 1)], [], []])
        assert node.errors["nvml"] == ""


def test_a_call_that_demands_a_reset_is_the_gpus_fault_and_not_the_collectors(gpus):
    gpus.set(0, nvmlDeviceGetHandleByIndex_v2=RESET_REQUIRED)
    gpus.set(2, nvmlDeviceRegisterEvents=RESET_REQUIRED)
    with collecting(**gpus.variables) as node:
        gpus.wait_until_watched(1, 2, 3)
        gpus.set(1, nvmlDeviceGetTotalEccErrors=RESET_REQUIRED)
        node.until(lambda: all(map(node.events, range(3))))
        assert [node.events(gpu) for gpu in (0, 1, 3)] == [[(RESET, 0, "undated")], [(RESET, 0)], []]
        assert (node.events(2)[0][0], node.gpus[1].sm_mhz, node.errors["nvml"]) == (RESET, 1980, "")
        gpus.set(0, nvmlDeviceGetHandleByIndex_v2=None)
        gpus.set(1, nvmlDeviceGetTotalEccErrors=None)
        gpus.set(2, nvmlDeviceRegisterEvents=None)
        node.until(lambda: not any(map(node.events, range(4))))


def test_a_lost_or_blocked_gpu_keeps_its_process_and_hides_no_other(gpus):
    for gpu in range(3):
        gpus.place(10 + gpu, gpu)
        gpus.place(10 + gpu, 3, used_bytes=1)
    places = {10 + gpu: gpus.uuid(gpu) for gpu in range(3)}
    with collecting(**gpus.variables) as node:
        gpus.wait_until_watched()
        node.look()
        threads = node.threads
        gpus.xid(0, 79)
        gpus.lose(0)
        gpus.block(1)
        gpus.block(2, "nvmlDeviceGetNvLinkState")
        node.until(lambda: len(node.events(0)) == 2 and node.gpus[1].unresponsive_ns and node.gpus[2].unresponsive_ns)
        assert sorted(node.events(0)) == [(XID, 79), (LOST, 0)]
        assert (node.gpus[0].gpu.pci, node.gpus[0].sm_mhz) == (gpus.pci(0), 0)

        gpus.xid(1, 119)
        gpus.set(2, block=None)
        gpus.set(3, ecc=1)
        gpus.place(13, 3)
        node.until(lambda: 13 in node.places and node.events(1) and node.events(3) and not node.gpus[2].unresponsive_ns)
        assert node.places == places | {13: gpus.uuid(3)}
        assert [node.events(gpu) for gpu in (1, 2, 3)] == [[(XID, 119)], [], [(ECC, 1)]]
        assert (node.threads, node.errors["nvml"]) == (threads, "")


def test_a_gpu_lost_before_the_agent_is_named_by_elimination(gpus, tmp_path):
    for name in ("bind", *map(gpus.pci, range(4))):
        (tmp_path / "bus/pci/drivers/nvidia" / name).mkdir(parents=True)
    gpus.lose(2)
    gpus.place(13, 3)
    with collecting(**gpus.variables, CCLD_SYSFS=str(tmp_path)) as node:
        node.until(lambda: node.places and node.gpus[2].gpu.pci)
        assert node.gpus[2].gpu == wire.Gpu(index=2, pci=gpus.pci(2))
        assert [node.events(gpu) for gpu in range(4)] == [[], [], [(LOST, 0, "undated")], []]


def test_what_a_gpu_cannot_tell_is_no_fault_and_spoils_nothing_else(gpus):
    gpus.set(0, ecc=None, nvlinks=None, sm_mhz=None, event_types=0, nvmlDeviceGetPciInfo_v3=NOT_SUPPORTED)
    gpus.set(1, throttle_reasons=4, nvmlDeviceGetCurrentClocksEventReasons=FUNCTION_NOT_FOUND)
    gpus.set(2, nvmlDeviceGetComputeRunningProcesses_v3=FUNCTION_NOT_FOUND, nvmlDeviceRegisterEvents=NOT_SUPPORTED)
    gpus.set(3, nvmlDeviceGetTotalEccErrors=UNKNOWN)
    with collecting(**gpus.variables) as node:
        node.until(lambda: [health.max_sm_mhz for health in node.seen.gpus] == [1980] * 4 and node.errors["nvml"])
        assert (node.gpus[0].gpu, node.gpus[0].sm_mhz) == (wire.Gpu(uuid=gpus.uuid(0)), 0)
        assert node.gpus[1].throttle_reasons == 4
        assert not any(map(node.events, range(4)))
        assert node.errors["nvml"] == "GPU 3: Unknown Error"
        assert not gpus.calls(0, "nvmlDeviceRegisterEvents")


def test_a_driver_that_is_missing_and_then_hangs_is_picked_up_when_it_works(gpus, ports):
    ports.add("mlx5_0:1")
    gpus.set_driver(nvmlInit_v2=DRIVER_NOT_LOADED)
    with collecting(**gpus.variables, **ports.variables) as node:
        node.until(lambda: "Driver Not Loaded" in node.errors["nvml"] and node.ports)
        gpus.set_driver(nvmlInit_v2=None, block="nvmlInit_v2")
        node.until(lambda: "has not returned" in node.errors["nvml"])
        assert (node.gpus, node.errors["infiniband"]) == ({}, "")
        gpus.set_driver(block=None)
        node.until(lambda: len(node.gpus) == 4 and not node.errors["nvml"])


def test_a_port_is_down_only_if_it_was_active_and_errors_count_only_if_they_grow(ports):
    ports.add("mlx5_0:1", symbol_error=500, port_rcv_errors=9, link_error_recovery="N/A (no PMA)")
    ports.add("mlx5_0:2", "DOWN")
    ports.add("mlx5_1:1")
    ports.add("mlx5_2:1")
    with collecting(**ports.variables) as node:
        ports.wait_until_watched("mlx5_0:1")
        node.until(lambda: len(node.ports) == 4)
        assert node.ports["mlx5_0:1"] == wire.Port(name="mlx5_0:1", state="ACTIVE")

        ports.set_counters("mlx5_0:2", symbol_error=7)
        ports.set_counters("mlx5_0:1", port_rcv_errors=0, port_xmit_data=10**9, rnr_nak_retry_err=5, symbol_error=502)
        ports.set_state("mlx5_1:1", "DOWN")
        ports.remove("mlx5_2:1")
        node.until(lambda: node.ports["mlx5_0:1"].errors and all(port.down_ns for port in node.seen.ports[2:]))
        assert [port.state for port in node.seen.ports] == ["ACTIVE", "DOWN", "DOWN", "REMOVED"]

        ports.set_counters("mlx5_0:1", symbol_error=503, local_ack_timeout_err=6)
        ports.set_state("mlx5_1:1", "ACTIVE")
        burst = {"symbol_error": 3, "local_ack_timeout_err": 6}
        node.until(lambda: node.ports["mlx5_0:1"].errors == burst and not node.ports["mlx5_1:1"].HasField("down_ns"))
        assert node.ports["mlx5_0:2"] == wire.Port(name="mlx5_0:2", state="DOWN")
        assert node.errors["infiniband"] == ""


def test_a_port_that_never_answers_hides_no_other(ports):
    ports.add("mlx5_0:1")
    ports.add("mlx5_1:1")
    ports.block("mlx5_0:1")
    with collecting(**ports.variables) as node:
        node.until(lambda: node.errors["infiniband"] and node.ports)
        assert node.errors["infiniband"] == "mlx5_0:1: a call has not returned"
        ports.set_state("mlx5_1:1", "INIT")
        node.until(lambda: node.ports["mlx5_1:1"].down_ns)
