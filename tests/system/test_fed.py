"""Faults that need a GPU to arise, fed to real agents and an analyzer through the plugin and the stand-ins."""

import re
import sys

import pytest

from support import nccl_rig
from support.faults.trial import PATIENCE_S, SETTLE_S
from support.faults.watch import Watch, ranks
from support.gpus import Gpus
from support.infiniband import Ports
from support.lab import verdict, wait_for

SIZE = 4
PRELUDE = """
from support.scripts.fed_rank import *
complete(start(submit()))
until("go")
"""
# Every rank submits all three. The victims' GPUs start the first, and hold the other two unstarted as well.
DEVICE_STALLS = """
operations = [submit() for _ in range(3)]
if rank != 2:
    start(operations[0])
"""


def all_enter(odd_steps):
    """Victims in a ring wait for data to come, and so for their own GPUs to produce."""
    return f"""
    operation = submit()
    start(operation)
    ring_steps(operation, *{odd_steps}.get(rank, (2, "gpu", 2, "wire")))
    """


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return nccl_rig.build(tmp_path_factory.mktemp("nvml")).library_dir


class Node:
    """Ranks 2 and 3 are on this one, with GPUs 0 and 1. Ranks 0 and 1 are on the cluster's own."""

    def __init__(self, lab, cluster, libraries, body):
        self._lab, variables = lab, cluster.admit()
        query = f"job={variables['CCLD_JOB']}"
        self.host = f"node-of-{variables['CCLD_JOB']}"
        self.gpus, self.ports = Gpus(lab.folder, libraries, 2), Ports(lab.folder / "sys")
        self.ports.add("mlx5_0:1")
        self.ports.add("mlx5_1:1", "DOWN")
        command = [sys.executable, lab.script(PRELUDE, body, "time.sleep(600)")]
        self.processes = []
        for rank in range(SIZE):
            here = {"CCLD_RING_DIR": lab.rings} if rank >= 2 else {}
            self.processes.append(lab.probed(command, RANK=rank, WORLD_SIZE=SIZE, **variables | here))
        for gpu, process in enumerate(self.processes[2:]):
            self.gpus.place(process.pid, gpu)
        lab.agent(cluster.analyzer, host=self.host, **self.gpus.variables, **self.ports.variables)
        self.gpus.wait_until_watched()
        self.ports.wait_until_watched("mlx5_0:1")
        wait_for(lambda: [job["operations"] for job in cluster.analyzer.jobs(query)] == [SIZE], lab.logs)
        self._watch = Watch(lambda: cluster.analyzer.diagnoses(query))

    def is_diagnosed(self, *expected):
        (self._lab.folder / "go").touch()
        if self._watch.until(lambda found: expected in map(verdict, found), PATIENCE_S):
            self._watch.keep_on(SETTLE_S)
        assert [verdict(found) for found in self._watch.latest] == [expected], f"{self._watch}\n{self._lab.logs()}"
        assert ranks(self._watch.ever, "culprits") == expected[1], str(self._watch)
        return self._watch.latest[0]


@pytest.fixture
def node(lab, cluster, libraries):
    return lambda body: Node(lab, cluster, libraries, body)


def test_a_kernel_that_never_returns_is_no_hardware_fault_for_an_xid_of_the_application(node):
    job = node(DEVICE_STALLS)
    job.gpus.xid(0, 13, 31, 43)
    job.gpus.set(0, pcie_width=4, throttle_reasons=0x40, sm_mhz=345)
    diagnosis = job.is_diagnosed("not_entered/device_stalled", [2], [])
    assert (diagnosis["remedy"], diagnosis["waiting"]) == ("investigate", [0, 1, 3])
    assert any("Xid 31, which points at the application" in line for line in diagnosis["evidence"]), diagnosis


def test_a_reset_that_can_wait_and_a_reboot_of_the_node_convict_no_gpu(node):
    job = node(DEVICE_STALLS)
    job.gpus.set(0, recovery=4)
    job.gpus.set(1, recovery=2)
    job.gpus.xid(1, 154)
    diagnosis = job.is_diagnosed("not_entered/device_stalled", [2], [])
    assert f"GPU 0 on {job.host}: the driver asks for a reset once its work is done." in diagnosis["evidence"]


GPU_FAULTS = {
    "Xid 79": lambda gpus: gpus.xid(1, 79),
    "2 uncorrectable ECC errors": lambda gpus: gpus.set(1, ecc=2),
    "NVLink 2 is down": lambda gpus: gpus.set(1, nvlinks="1101"),
    "NVML has lost it": lambda gpus: (gpus.set(0, nvlinks="0111"), gpus.lose(1)),
    "Xid 46, it has stopped processing": lambda gpus: (gpus.xid(1, 46), gpus.set(0, recovery=1)),
    "the driver asks for a reset of the GPU": lambda gpus: (gpus.set(1, recovery=1), gpus.set(0, recovery=3)),
    "NVML says that it needs a reset": lambda gpus: gpus.set(1, nvmlDeviceGetClockInfo=16),
}


@pytest.mark.parametrize("fault", GPU_FAULTS)
def test_a_failed_gpu_is_named_with_its_uuid_and_address(node, fault):
    job = node("start(submit())")
    GPU_FAULTS[fault](job.gpus)
    diagnosis = job.is_diagnosed("hardware_fault/gpu", [3], [])
    (culprit,) = diagnosis["culprits"]
    assert (culprit["gpu"], culprit["gpu_index"], culprit["pci"]) == (job.gpus.uuid(1), 1, job.gpus.pci(1))
    assert (diagnosis["severity"], diagnosis["remedy"], culprit["host"]) == ("critical", "drain_host", job.host)
    assert fault in diagnosis["summary"]


def test_an_nvml_call_that_never_returns_stalls_neither_the_agent_nor_the_verdict(node):
    job = node(DEVICE_STALLS)
    job.gpus.block(0)
    diagnosis = job.is_diagnosed("not_entered/device_stalled", [2], [])
    assert diagnosis["culprits"][0]["gpu"] == job.gpus.uuid(0)
    assert f"NVML does not answer for GPU 0 on {job.host}." in diagnosis["evidence"]


def test_kernels_that_end_because_they_were_aborted_are_no_recovery(lab, cluster):
    body = """
        from support.scripts.fed_rank import *
        complete(start(submit()))
        time.sleep(600 * (rank == 2))
        kernel = start(submit())
        until("abort")
        complete(kernel)
        finalize()
        os.abort()
    """
    job, script = cluster.admit(), lab.script(body)
    victims = [lab.probed([sys.executable, script], RANK=rank, WORLD_SIZE=3, **job) for rank in range(3)][:2]
    watch = Watch(lambda: cluster.analyzer.diagnoses(f"job={job['CCLD_JOB']}"))
    assert watch.until(bool, PATIENCE_S), lab.logs()
    (lab.folder / "abort").touch()
    wait_for(lambda: all(victim.poll() for victim in victims))
    watch.keep_on(2 * SETTLE_S)
    assert {(str(verdict(one)), one["state"]) for one in watch.ever} == {
        (str(("not_entered/stalled", [2], [])), "open")
    }


def test_where_no_counter_differs_nobody_is_named(node):
    diagnosis = node(all_enter({})).is_diagnosed("hardware_fault/unknown", [], [])
    assert diagnosis["evidence"][:2] == ["Waits for data: ranks 0-3.", "Waits for its GPU to produce data: ranks 0-3."]


def test_a_gpu_that_has_its_input_and_produces_nothing_is_told_from_the_peer_that_it_keeps_waiting(node):
    job = node(all_enter({2: (3, "peer", 2, "wire"), 3: (2, "gpu", 2, "gpu")}))
    diagnosis = job.is_diagnosed("hardware_fault/gpu", [3], [])
    assert diagnosis["remedy"] == "investigate"
    assert "Has data for a peer that is not ready: rank 2." in diagnosis["evidence"]


@pytest.mark.parametrize("waits_for", ["wire", "peer"])
def test_one_stuck_wire_has_both_of_its_ends_as_suspects(node, waits_for):
    diagnosis = node(all_enter({1: (2, waits_for, 2, "wire")})).is_diagnosed("hardware_fault/link", [], [1, 2])
    assert diagnosis["remedy"] == "investigate" and diagnosis["evidence"][0].startswith("On channel 0, rank 1 ")


def test_a_port_that_went_down_decides_between_the_ends_of_a_stuck_wire(node):
    job = node(all_enter({1: (2, "wire", 2, "wire")}))
    job.ports.set_state("mlx5_0:1", "DOWN")
    diagnosis = job.is_diagnosed("hardware_fault/link", [2], [])
    assert (diagnosis["remedy"], diagnosis["culprits"][0]["nic"]) == ("drain_host", "mlx5_0:1")


def test_a_wrong_size_is_found_far_behind_hosts_that_ran_ahead_by_different_lengths(node):
    body = """
    operations = [submit(512 if (rank, call) == (1, 100) else 1024) for call in range(2, 150 + 200 * rank)]
    start(operations[0])
    """
    diagnosis = node(body).is_diagnosed("inconsistent/size_mismatch", [1], [])
    assert "2,048 bytes" in diagnosis["summary"] and "call 100 of world" in diagnosis["summary"]


def test_a_throttled_gpu_is_named_with_its_clocks_and_the_reason(node):
    job = node("train([0.1, 0.1, 0.1, 0.2], 0.01)")
    job.gpus.set(0, throttle_reasons=0x4, sm_mhz=1755)
    job.gpus.set(1, throttle_reasons=0x40, sm_mhz=870)
    diagnosis = job.is_diagnosed("computation_slow/throttled", [3], [])
    assert (diagnosis["remedy"], diagnosis["culprits"][0]["gpu"]) == ("drain_host", job.gpus.uuid(1))
    assert all(words in diagnosis["summary"] for words in ("870 MHz", "1755 MHz", "thermal")), diagnosis
    assert diagnosis["slowdown"] == pytest.approx(0.1 / 0.21, abs=0.01)


def test_slow_network_steps_give_the_rate_and_both_ends_of_their_link(node):
    body = """
    for step in itertools.count(1):
        operation, gpu_ns = submit(), 10**17 + step * 10**9 // 4
        kernel, due = start(operation, gpu_ns), time.monotonic() + 0.25
        send_around(operation, 1 << 20, 0.2 if rank == 1 else 0.01)
        time.sleep(max(due - time.monotonic(), 0))
        complete(kernel, gpu_ns + 10**9 // 5)
    """
    diagnosis = node(body).is_diagnosed("communication_slow/link", [], [1, 2])
    assert re.match(r"Rank 1 sends to rank 2 at [2-5]\d Mbit/s, .* by NCCL's network steps", diagnosis["evidence"][0])
