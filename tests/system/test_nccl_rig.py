"""The rig itself: stock NCCL over the stand-ins computes the right values."""

import os
import shutil
import subprocess
import sys
import textwrap
import time

import pytest

from support import nccl_rig
from support.paths import TESTS

# Reached only by a hang.
JOB_TIMEOUT_S = 60

PRELUDE = """
import time
from support.nccl_rig import nccl

comm = nccl.init()
rank, size = comm.rank, comm.size
ranks = range(size)

def values(of_rank, count):
    # The period is prime, so a chunk in the wrong place shows. Sums of small integers are exact in float32.
    return ([float(i * (of_rank + 1) + of_rank) for i in range(251)] * (count // 251 + 1))[:count]

def sums(count):
    return ([sum(column) for column in zip(*(values(r, 251) for r in ranks))] * (count // 251 + 1))[:count]

def raises(error, function, *arguments):
    try:
        function(*arguments)
    except error:
        return True
    return False
"""

EVERY_OPERATION = """
for count in (1, 1001, 100_003):
    mine, blocks = values(rank, count), values(rank, count * size)
    my_block = slice(rank * count, (rank + 1) * count)
    assert comm.all_reduce(mine) == sums(count)
    assert comm.all_gather(mine) == sum((values(r, count) for r in ranks), [])
    assert comm.reduce_scatter(blocks) == sums(count * size)[my_block]
    assert comm.broadcast(mine, 1) == values(1, count)
    assert comm.reduce(mine, 1) == (sums(count) if rank == 1 else [])
    assert comm.all_to_all(blocks) == sum((values(r, count * size)[my_block] for r in ranks), [])

    with nccl.group():
        comm.send(mine, (rank + 1) % size)
        received = comm.recv(count, (rank - 1) % size)
    assert received.wait() == values((rank - 1) % size, count)

    with nccl.group():
        from_each_root = [comm.broadcast(values(rank, count + root), root) for root in ranks]
    assert [pending.wait() for pending in from_each_root] == [values(root, count + root) for root in ranks]
comm.destroy()
"""


@pytest.fixture
def run_job(rig, tmp_path):
    """Runs a script on every rank, and fails as soon as one of them does."""
    processes = []

    def run(world_size, script, **settings):
        logs = [tmp_path / f"rank-{rank}.log" for rank in range(world_size)]
        settings = {"PYTHONPATH": str(TESTS), "NCCL_DEBUG": "WARN", **settings}
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
        for rank, log in enumerate(logs):
            env = os.environ | rig.env(rank, world_size, tmp_path) | settings
            with log.open("w") as output:
                processes.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))

        deadline = time.monotonic() + JOB_TIMEOUT_S
        while None in (codes := [p.poll() for p in processes]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert codes == [0] * world_size, "\n".join(f"{log.name}:\n{log.read_text()}" for log in logs)

    yield run
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize(("world_size", "protocol"), [(3, "LL"), (4, "Simple")])
def test_every_operation_gives_the_right_values(run_job, world_size, protocol):
    # Sends ignore NCCL_PROTO. Small ones use LL only where they have been given its buffers.
    run_job(world_size, EVERY_OPERATION, NCCL_PROTO=protocol, NCCL_ALLOC_P2P_NET_LL_BUFFERS=str(int(protocol == "LL")))


@pytest.mark.parametrize("protocol", ["LL", "Simple"])
def test_messages_that_span_four_channels_and_wrap_their_fifos(run_job, protocol):
    small_fifos = {"NCCL_BUFFSIZE": "65536", "NCCL_LL_BUFFSIZE": "65536", "NCCL_P2P_NET_CHUNKSIZE": "8192"}
    run_job(2, EVERY_OPERATION, NCCL_PROTO=protocol, NCCL_MIN_NCHANNELS="4", **small_fifos)


def test_a_group_too_large_for_the_launch_arguments(run_job):
    script = """
    with nccl.group():
        totals = {count: comm.all_reduce(values(rank, count)) for count in range(1, 20_000, 199)}
    assert all(total.wait() == sums(count) for count, total in totals.items())
    comm.destroy()
    """
    run_job(2, script)


def test_the_host_runs_ahead_of_an_occupied_stream(run_job):
    script = """
    stuck = nccl.init()
    stuck.occupy_stream(3600)
    never = stuck.all_reduce([1], wait=False)

    started = time.monotonic()
    comm.occupy_stream(0.2)
    totals = [comm.all_reduce([step], wait=False) for step in range(10)]
    assert [total.wait() for total in totals] == [[step * size] for step in range(10)]
    assert time.monotonic() - started >= 0.2
    assert not never.done()
    comm.destroy()
    """
    run_job(2, script)


def test_graphs_replay_on_new_input_between_eager_calls(run_job):
    script = """
    other = comm.split(0, -rank)
    with comm.capture(other) as graph:
        total = comm.all_reduce(values(rank, 1001))
        gathered = other.all_gather([0])
        with nccl.group():
            comm.send([rank], 1 - rank)
            received = comm.recv(1, 1 - rank)
    with comm.capture() as too_large_for_arguments, nccl.group():
        totals = {count: comm.all_reduce(values(rank, count)) for count in range(1, 20_000, 199)}
    assert not total.done()

    for step in range(3):
        gathered.set_input([rank + step])
        graph.replay(wait=False)
        too_large_for_arguments.replay(wait=False)
        assert comm.all_reduce([step]) == other.all_reduce([step]) == [2 * step]
        assert (total.wait(), gathered.wait(), received.wait()) == (sums(1001), [1 + step, step], [1 - rank])
    assert all(total.wait() == sums(count) for count, total in totals.items())
    other.destroy()

    if rank == 0:
        hung = too_large_for_arguments.replay(wait=False)
        assert raises(TimeoutError, hung.wait, 0.1)
    comm.abort()
    """
    # cuMem makes NCCL connect lazily, here in the middle of a capture.
    run_job(2, script, NCCL_CUMEM_ENABLE="1")


def test_split_communicators_work_beside_their_parent(run_job):
    script = """
    pair = comm.split(rank % 2, -rank)
    assert pair.all_gather([rank]) == [rank % 2 + 2, rank % 2]
    alone = comm.split(0 if rank == 0 else None, 0)
    assert alone.all_reduce([7]) == [7] if rank == 0 else alone is None
    assert comm.all_reduce([1]) == [4]
    pair.destroy()
    comm.destroy()
    """
    run_job(4, script)


def test_abort_ends_an_operation_that_a_rank_skipped(run_job):
    script = """
    spare = nccl.init()
    if rank != 2:
        hung = comm.all_reduce([1], wait=False)
        assert raises(TimeoutError, hung.wait, 0.1)
        comm.abort()
        assert raises(nccl.NcclError, hung.wait)
        assert raises(nccl.NcclError, comm.all_reduce, [1])
    assert spare.all_reduce([1]) == [3]
    spare.destroy()
    """
    run_job(3, script)


@pytest.mark.skipif(shutil.which("cc") is None, reason="the NVML stand-in needs a C compiler named cc")
def test_pynvml_follows_the_state_file(tmp_path):
    pytest.importorskip("pynvml")
    script = """
    import os, pathlib, pynvml, pytest

    def gpus():
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            (
                pynvml.nvmlDeviceGetUUID(handle),
                pynvml.nvmlDeviceGetPciInfo(handle).busId,
                [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)],
            )
            for handle in handles
        ]

    state = pathlib.Path(os.environ["NVML_STANDIN_STATE"])
    pytest.raises(pynvml.NVMLError_DriverNotLoaded, pynvml.nvmlInit)

    state.write_text("GPU-a 00000000:3B:00.0 11 12\\nGPU-b 00000000:5E:00.0\\n")
    pynvml.nvmlInit()
    assert gpus() == [("GPU-a", "00000000:3B:00.0", [11, 12]), ("GPU-b", "00000000:5E:00.0", [])]
    second = pynvml.nvmlDeviceGetHandleByIndex(1)

    state.write_text("GPU-a 00000000:3B:00.0 13")
    assert gpus() == [("GPU-a", "00000000:3B:00.0", [13])]
    pytest.raises(pynvml.NVMLError_GpuIsLost, pynvml.nvmlDeviceGetUUID, second)

    state.write_text("GPU-a 00000000:3B:00.0 not-a-pid")
    pytest.raises(pynvml.NVMLError_Unknown, gpus)
    pynvml.nvmlShutdown()
    """
    library_dir = nccl_rig.build(tmp_path).library_dir
    env = os.environ | {"LD_LIBRARY_PATH": str(library_dir), "NVML_STANDIN_STATE": str(tmp_path / "gpus")}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=env, check=True, timeout=JOB_TIMEOUT_S)
