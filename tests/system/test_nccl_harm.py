"""Jobs that kernel events or ccld's variables would hang or crash on stock NCCL. Each must run to its end."""

import subprocess
import sys

import pytest

from ccld_proto import codes
from nccl_versions import newest_interface
from support.lab import NCCL
from support.records import finished

CALLS_ONLY = 16
POOL_BYTES = 35_000_000

SEVERAL_ROOTS = """
    with nccl.group():
        results = [comm.broadcast([float(rank)] * (8 + root), root) for root in range(size)]
    assert [result.wait()[0] for result in results] == list(range(size))
"""
# The ranks, the job, its variables, and whether it ends kernel events on NCCL 2.29 and 2.30.
JOBS = {
    "captures while a call is queued behind a replay": (
        2,
        """
    with comm.capture() as first:
        comm.all_reduce([1.0])
    first.replay()
    comm.occupy_stream(0.5)
    first.replay(wait=False)
    queued = comm.all_reduce([1.0], wait=False)
    with comm.capture():
        comm.all_reduce([1.0])
    queued.wait()
        """,
        {},
        False,
    ),
    "replays a graph of several calls": (
        2,
        """
    with comm.capture() as graph:
        for _ in range(3):
            comm.all_reduce([1.0])
    for _ in range(3):
        graph.replay()
        """,
        {},
        False,
    ),
    "exchanges uneven sizes": (
        3,
        """
    count = lambda source, target: 16 if (target - source) % size == 1 else 100_000
    with nccl.group():
        for peer in set(range(size)) - {rank}:
            comm.send([1.0] * count(rank, peer), peer)
            last = comm.recv(count(peer, rank), peer)
    last.wait()
        """,
        {"NCCL_MAX_NCHANNELS": 1, "NCCL_NET_SHARED_BUFFERS": 0},
        False,
    ),
    "broadcasts from one root": (2, "comm.broadcast([1.0], 0); comm.broadcast([1.0], 1)", {}, False),
    "broadcasts from several roots": (2, SEVERAL_ROOTS, {}, True),
    "broadcasts after an all-to-all": (2, "comm.all_to_all([1.0] * 8); comm.broadcast([1.0], 0)", {}, True),
    "broadcasts between replays": (
        2,
        """
    with comm.capture() as graph:
        comm.all_reduce([1.0])
    comm.all_reduce([1.0])
    graph.replay()
    comm.broadcast([1.0], 0)
    graph.replay()
        """,
        {},
        True,
    ),
}
FIRST, LAST = "comm.all_reduce([1.0])", "assert comm.all_reduce([1.0]) == [size]\ncomm.destroy()"


def start_ranks(lab, rig, size, *parts, inside=(), probed=lambda rank: True, **variables):
    script = lab.script(NCCL, *parts)
    (meeting := script.with_suffix("")).mkdir()
    command = [*inside, sys.executable, script]
    starts = [lab.probed if probed(rank) else lab.start for rank in range(size)]
    return [start(command, **rig.env(rank, size, meeting), **variables) for rank, start in enumerate(starts)]


@pytest.mark.parametrize("detail", ["auto", "links"])
@pytest.mark.parametrize("job", JOBS)
def test_nccl_does_not_hang_in_a_job_that(lab, rig, job, detail):
    size, body, variables, ends_kernel_events = JOBS[job]
    for process in start_ranks(lab, rig, size, FIRST, body, LAST, CCLD_DETAIL=detail, **variables):
        process.finish()
    rank = lab.read_rings()[0]
    records = finished(lab, rank)
    assert not (records["flags"] & codes.FAILED).any()  # as one would have that was pending until the end
    assert len(rank.ring.links())
    if (newest_interface(), detail) == (6, "links"):
        assert not records[0]["flags"] and bool(rank.communicators[0]["flags"] & CALLS_ONLY) == ends_kernel_events
        assert bool(records[-1]["flags"] & codes.UNOBSERVABLE) == ends_kernel_events


def test_by_default_a_graph_may_hold_a_broadcast(lab, rig):
    body = """
        with comm.capture() as graph:
            comm.all_reduce([1.0])
            comm.broadcast([1.0], 0)
            comm.all_reduce([1.0])
        graph.replay()
        graph.replay()
    """
    for process in start_ranks(lab, rig, 2, FIRST, body, LAST):
        process.finish()
    assert lab.read_rings()[0].communicators["calls"][0] >= 5


@pytest.mark.parametrize("detail", ["auto", "links"])
def test_a_job_with_ccld_on_half_of_its_ranks_broadcasts_from_several_roots(lab, rig, detail):
    half = {"probed": lambda rank: rank % 2, "CCLD_DETAIL": detail}
    for process in start_ranks(lab, rig, 4, FIRST, SEVERAL_ROOTS, LAST, **half):
        process.finish()
    assert sorted(lab.read_rings()) == [1, 3]


@pytest.fixture
def small_shared_memory(lab):
    """Gives the start of a command that runs in a private /dev/shm of so many bytes, the same for each such command."""

    def make(size_bytes):
        mount = f"mount -t tmpfs -o size={size_bytes} tmpfs /dev/shm && echo mounted && exec sleep 600"
        holder = lab.start(["unshare", "--mount", "sh", "-c", mount])
        holder.until("mounted")
        return ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", f"--wd={lab.folder}"]

    if subprocess.run(["unshare", "--mount", "mount", "-t", "tmpfs", "x", "/dev/shm"], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    return make


TWELVE_COMMUNICATORS = """
    import shutil
    groups = [comm, *(comm.split(0, rank) for _ in range(11))]
    for group in groups:
        assert group.all_reduce([1.0]) == [2.0]
    print(shutil.disk_usage("/dev/shm").used)
    comm.all_reduce([1.0])
    for group in groups:
        group.destroy()
"""


def test_twelve_communicators_fit_in_shared_memory_that_just_holds_them_without_ccld(lab, rig, small_shared_memory):
    roomy = small_shared_memory(30 * POOL_BYTES)
    bare = start_ranks(lab, rig, 2, TWELVE_COMMUNICATORS, inside=roomy, probed=lambda rank: False)
    needed_bytes = max(int(process.finish().out) for process in bare)
    assert needed_bytes > 24 * 30_000_000

    tight = small_shared_memory(needed_bytes)
    variables = {"CCLD_RING_DIR": "/dev/shm/ccld", "CCLD_RUN": "test", "LOCAL_WORLD_SIZE": 2}
    job = [process.finish() for process in start_ranks(lab, rig, 2, TWELVE_COMMUNICATORS, inside=tight, **variables)]
    (warning,) = [line for process in job for line in process.said]
    assert "ccld has freed its part" in warning and max(int(process.out) for process in job) == needed_bytes
    assert lab.start([*tight, "ls", "/dev/shm/ccld"]).finish().out == ""


@pytest.mark.parametrize(("detail", "with_room"), [("auto", 1), ("kernels", 7)])
def test_kernel_events_end_when_the_pools_that_they_are_owed_would_not_fit(lab, small_shared_memory, detail, with_room):
    """Within one node, where NCCL has no pool but for them."""
    body = """
        from support.scripts.fed_rank import *
        finalize()
        for count in itertools.count():
            init(count, nodes=1)
            if not mask.value & 1 << 6:
                break
        print(count)
    """
    command = [*small_shared_memory(16 * POOL_BYTES), sys.executable, lab.script(body)]
    job = lab.probed(command, RANK=0, WORLD_SIZE=2, CCLD_DETAIL=detail, CCLD_RUN="test").finish()
    assert int(job.out) == with_room and ["/dev/shm" in line for line in job.said] == [True] * (detail != "auto")
    assert lab.read_rings()[0].communicators["flags"][1:].tolist() == [CALLS_ONLY] * (with_room + 1)
