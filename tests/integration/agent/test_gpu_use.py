"""What a real agent's surveys say of a resting rank's GPU, through pynvml over the stand-in."""

import contextlib
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from ccld_analyzer.ingest.answers import apply_survey
from ccld_analyzer.state.answers import GpuUse
from ccld_analyzer.state.ranks import Ranks
from ccld_proto.v1 import telemetry_pb2 as wire
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerServicer, add_AnalyzerServicer_to_server
from support import nccl_rig
from support.gpus import Gpus
from support.lab import wait_for

SAMPLE = "nvmlDeviceGetUtilizationRates"
RESTS = """
from support.scripts.fed_rank import *
start(submit())
time.sleep(600)
"""
UNREADABLE = (GpuUse.UNKNOWN, False)


class Surveyor(AnalyzerServicer):
    """An analyzer that asks for surveys when the test says so, and keeps them by rank."""

    def __init__(self, lab):
        self.processes, self.surveys, self.batches = {}, {}, 0
        self._requests = queue.SimpleQueue()
        self._server = grpc.server(ThreadPoolExecutor(2))
        add_AnalyzerServicer_to_server(self, self._server)
        self.grpc = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()
        lab.closing(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._requests.put(None)
        self._server.stop(0)

    def Stream(self, batches, context):
        threading.Thread(target=self._listen, args=(batches,), daemon=True).start()
        yield wire.Request()
        yield from iter(self._requests.get, None)

    def _listen(self, batches):
        with contextlib.suppress(grpc.RpcError):
            for batch in batches:
                self.processes |= {one.process: one.identity.rank for one in batch.ranks if one.HasField("identity")}
                for survey in batch.surveys:
                    rank = Ranks().add(0, "node-a", 0)
                    apply_survey(rank, survey, 0.0)
                    self.surveys.setdefault(self.processes[survey.process], []).append(rank.survey)
                self.batches += 1

    def ask(self, *ranks):
        self._requests.put(wire.Request(survey=[key for key, rank in self.processes.items() if rank in ranks]))

    def pass_batches(self, count):
        last = self.batches + count
        wait_for(lambda: self.batches >= last)

    def until(self, *expected):
        """Waits until the latest survey of each rank, from 0 on, has this use and this readability."""

        def latest():
            return tuple((told[-1].gpu_use, told[-1].gpu_readable) for _, told in sorted(self.surveys.items()))

        wait_for(lambda: latest() == expected, latest)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return nccl_rig.build(tmp_path_factory.mktemp("nvml")).library_dir


@pytest.fixture
def node(lab, libraries):
    def start(size, arrange=lambda gpus, pids: None):
        """Each rank has the GPU of its own number."""
        gpus, surveyor, script = Gpus(lab.folder, libraries, size), Surveyor(lab), lab.script(RESTS)
        pids = [lab.probed([sys.executable, script], RANK=rank, WORLD_SIZE=size).pid for rank in range(size)]
        for gpu, pid in enumerate(pids):
            gpus.place(pid, gpu)
            gpus.set(gpu, utilization=0)
        arrange(gpus, pids)
        lab.agent(surveyor, **gpus.variables)
        gpus.wait_until_watched()
        wait_for(lambda: len(surveyor.processes) == size, lab.logs)
        return gpus, surveyor

    return start


def test_a_gpu_is_sampled_only_during_a_survey_and_its_use_is_timed_from_the_start_of_that(node):
    gpus, surveyor = node(2)
    assert gpus.calls(0, SAMPLE) == 0
    surveyor.ask(0)
    told = wait_for(lambda: surveyor.surveys.get(0))
    wait_for(lambda: told[-1].gpu_use_s >= 2)
    assert told[0].gpu_readable and told[-1].gpu_use is GpuUse.IDLE

    gpus.set(0, utilization=100)
    busy = wait_for(lambda: [survey for survey in told if survey.gpu_use is GpuUse.BUSY])
    assert busy[0].gpu_use_s < 2
    wait_for(lambda: told[-1].gpu_use_s >= 1)

    surveyor.ask()
    surveyor.pass_batches(3)
    samples, surveyor.surveys = gpus.calls(0, SAMPLE), {}
    surveyor.pass_batches(2)
    assert (gpus.calls(0, SAMPLE), gpus.calls(1, SAMPLE)) == (samples, 0)
    surveyor.ask(0)
    surveyor.until((GpuUse.BUSY, True))
    assert surveyor.surveys[0][0].gpu_use_s == 0


def test_the_bounds_of_idle_and_busy_and_a_call_that_fails_or_never_returns(node):
    gpus, surveyor = node(4)
    for gpu, percent in enumerate((1, 2, 89, 90)):
        gpus.set(gpu, utilization=percent)
    surveyor.ask(0, 1, 2, 3)
    surveyor.until((GpuUse.IDLE, True), (GpuUse.MIXED, True), (GpuUse.MIXED, True), (GpuUse.BUSY, True))
    gpus.block(0, SAMPLE)
    gpus.set(1, **{SAMPLE: 999})
    gpus.lose(2)
    surveyor.until(UNREADABLE, UNREADABLE, UNREADABLE, (GpuUse.BUSY, True))
    gpus.set(0, block=None)
    surveyor.until((GpuUse.IDLE, True), UNREADABLE, UNREADABLE, (GpuUse.BUSY, True))


def test_a_gpu_that_is_divided_or_shared_says_nothing_and_a_stray_context_shares_nothing(node):
    def arrange(gpus, pids):
        gpus.place(pids[1], 0, used_bytes=1 << 20)
        gpus.set(0, mig=0)
        gpus.set(1, mig=1)
        gpus.set(2, mps=1)
        gpus.place(1, 3, used_bytes=1 << 20)
        gpus.evict(pids[4], 4)

    _, surveyor = node(5, arrange)
    surveyor.ask(*range(5))
    surveyor.until((GpuUse.IDLE, True), *[UNREADABLE] * 4)
    assert {survey.gpu_use for rank in range(1, 5) for survey in surveyor.surveys[rank]} == {GpuUse.UNKNOWN}
