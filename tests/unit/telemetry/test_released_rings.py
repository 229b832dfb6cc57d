"""Jobs outlive releases, so every later agent must read the rings in released/. They are never regenerated.

ring-v1.ring.xz is rank 0's of two, written by the hook and the plugin of commit 1e0c936, with gloo in PyTorch 2.13 and
stock NCCL 2.30.7 on the rig. Each rank ran this, with CCLD_JOB=released and CCLD_HANG_AFTER=120:

    for _ in range(4):
        dist.all_reduce(torch.ones(4))
        comm.all_reduce([1.0] * 1024)
        optimizer.step()
    dist.recv(torch.ones(2), 0) if rank else dist.send(torch.ones(2), 1)
    comm.recv(8, 0) if rank else comm.send([1.0] * 8, 1)
    other = comm.split(0, -rank)
    other.broadcast([1.0] * 16, 1)
    other.destroy()
    gc.collect()
    if rank == 0:  # which was then killed
        dist.all_reduce(torch.ones(8, dtype=torch.int64), async_op=True)
        comm.all_reduce([1.0] * 256, wait=False)
        comm.all_gather([1.0] * 4, wait=False)
"""

import contextlib
import lzma
import time
from operator import attrgetter

import pytest

from ccld_probe.agent.inspection.surveys import Surveys
from ccld_probe.agent.ranks.rings import Rings
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto.v1 import telemetry_pb2 as wire
from support import batches
from support.paths import RELEASED

# Version 1's codes, restated so that a change to the agent's own cannot pass.
ALL_REDUCE, ALL_GATHER, BROADCAST = 1, 2, 4
INT8, INT64, FLOAT32 = 1, 5, 8
CLOSED, ASYNC_AND_OVERLAPPING = 1, 192
GLOO, NCCL, SPLIT = 1, 2, 3


def fields(messages, names):
    return list(map(attrgetter(*names.split()), messages))


def rows(batch, table, names):
    return batches.rows(batch, table)[names.split()].tolist()


@pytest.fixture
def ranks(tmp_path):
    (tmp_path / "v1.ring").write_bytes(lzma.decompress((RELEASED / "ring-v1.ring.xz").read_bytes()))
    with contextlib.closing(Rings(tmp_path)) as rings:
        yield rings.read(time.monotonic())


@pytest.fixture
def batch(ranks):
    (batch,) = Encoder("node").batches(ranks, {})
    return batch


def test_v1_says_who_the_rank_was(batch):
    (update,) = batch.ranks
    assert fields([update.identity], "job rank world_size local_world_size hang_after_s one_host") == [
        ("released", 0, 2, 2, 120, True)
    ]
    assert rows(batch, "ranks", "liveness ending") == [(wire.LIVENESS_DEAD, wire.ENDING_UNSPECIFIED)]
    assert rows(batch, "ranks", "operations steps joins collections collection_ns") == [(14, 4, 1, 1, 1361079223)]
    assert rows(batch, "ranks", "first end dropped") == [(0, 23, 0)]
    assert fields(update.memberships, "number id local_rank size name gpu_clock") == [
        (GLOO, 11626196655518627984, 0, 2, "default_pg", False),
        (NCCL, 11676900065108078367, 0, 2, "", True),
        (SPLIT, 6375079890952755478, 1, 2, "", True),
    ]


def test_v1_says_where_the_rank_stopped(batch):
    assert rows(
        batch, "positions", "communicator flags calls settled_call submitted started completed timed untimed"
    ) == [
        (GLOO, 0, 5, 4, 5, 5, 4, 5, 0),
        (NCCL, 0, 6, 4, 6, 5, 4, 5, 0),
        (SPLIT, CLOSED, 1, 1, 1, 1, 1, 1, 0),
    ]
    assert rows(batch, "pending", "communicator function dtype flags bytes call sequence started") == [
        (GLOO, ALL_REDUCE, INT64, ASYNC_AND_OVERLAPPING, 64, 5, 5, True),
        (NCCL, ALL_REDUCE, FLOAT32, 0, 1024, 5, 5, True),
        (NCCL, ALL_GATHER, INT8, 0, 32, 6, 6, False),  # NCCL runs an all-gather on bytes
    ]
    assert rows(batch, "peers", "communicator peer sends receives sends_started receives_started") == [
        (GLOO, 1, 1, 0, 1, 0),
        (NCCL, 1, 1, 0, 1, 0),
    ]


def test_v1_gives_the_calls_and_their_hashes(batch):
    assert rows(batch, "calls", "communicator call function dtype peer bytes") == [
        *((GLOO, call, ALL_REDUCE, FLOAT32, -1, 16) for call in range(1, 5)),
        (GLOO, 5, ALL_REDUCE, INT64, -1, 64),
        *((NCCL, call, ALL_REDUCE, FLOAT32, -1, 4096) for call in range(1, 5)),
        (NCCL, 5, ALL_REDUCE, FLOAT32, -1, 1024),
        (NCCL, 6, ALL_GATHER, FLOAT32, -1, 32),
        (SPLIT, 1, BROADCAST, FLOAT32, 1, 64),
    ]
    assert rows(batch, "calls", "hash")[-2:] == [(14288395528582467361,), (5757616785329112062,)]
    assert (SPLIT, 1, 5757616785329112062) in rows(batch, "marks", "communicator call hash")


def test_v1_gives_times_by_both_clocks(batch):
    timings = rows(batch, "timings", "communicator sequence clock_ns busy_ns idle_ns bytes step size duration_ns")
    assert [row[:2] for row in timings] == [*((n, call) for call in range(1, 5) for n in (GLOO, NCCL)), (SPLIT, 1)]
    assert timings[6:8] == [
        (GLOO, 4, 24078492458568, 239707394, 1460018687, 64, 3, 16, 43758694),
        (NCCL, 4, 1798222265851229415, 845188713, 231988878, 16384, 3, 4096, 32574081),
    ]
    assert rows(batch, "paces", "steps operations clock_ns idle_ns") == [(3, 3, 268619507, 231988878)]


def test_v1_gives_the_network_steps(ranks, batch):
    assert rows(batch, "flows", "communicator peer channels bytes") == [(NCCL, 1, 2, 33824), (SPLIT, 0, 1, 128)]
    ranks[0].pid = 0  # the writer's number may be some other process's by now
    surveys = Surveys()
    (survey,) = surveys.report(ranks)
    assert not list(surveys.report([]))  # which ends its thread
    assert sorted(fields(survey.links, "communicator peer channel sending posted moved done")) == [
        (NCCL, 1, 0, False, 10, 8, 8),
        (NCCL, 1, 0, True, 10, 9, 9),
        (NCCL, 1, 1, True, 1, 1, 1),
        (SPLIT, 0, 0, True, 1, 1, 1),
    ]
