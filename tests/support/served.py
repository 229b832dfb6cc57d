"""An analyzer in the test's own process, on loopback, and a small job to tell it of."""

import contextlib
import hashlib
import queue
import threading

import httpx
import numpy as np

from ccld_analyzer.access import OPEN
from ccld_analyzer.service.analyzer import Analyzer
from ccld_analyzer.service.server import Address, Server
from ccld_analyzer.store.store import Store
from ccld_probe.agent.uplink.stream import open_channel
from ccld_proto.tables import STANDSTILL
from ccld_proto.v1 import telemetry_pb2 as wire
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerStub
from support.batches import BatchBuilder
from support.lab import TIMEOUT_S
from support.planned import plan_rows

ANYWHERE = Address("127.0.0.1", 0)


def serving(access=OPEN, *, http=ANYWHERE, store=None):
    return contextlib.closing(Server(ANYWHERE, http, store or Store("sqlite://"), access=access))


@contextlib.contextmanager
def stub(server):
    with open_channel(str(server.grpc_address)) as channel:
        yield AnalyzerStub(channel)


@contextlib.contextmanager
def streaming(stub):
    """Yields a way to send a batch, and the analyzer's requests."""
    outbox = queue.SimpleQueue()
    call = stub.Stream(iter(outbox.get, None), timeout=TIMEOUT_S)
    try:
        yield outbox.put, call
    finally:
        outbox.put(None)
        call.cancel()


@contextlib.contextmanager
def held(monkeypatch):
    """Keeps the analyzer's event loop inside a review."""
    inside, released, review = threading.Event(), threading.Event(), Analyzer.review
    monkeypatch.setattr(Analyzer, "review", lambda *given: (inside.set(), released.wait(), review(*given))[-1])
    try:
        assert inside.wait(TIMEOUT_S)
        yield
    finally:
        released.set()


def get(server, path, *, token=None, tls=False):
    url = f"{'https' if tls else 'http'}://{server.http_address}{path}"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.get(url, headers=headers, verify=tls, trust_env=False, timeout=TIMEOUT_S)


def with_plans(told, steps, slower):
    """Add plans to the batch, which each rank overruns by its factor in `slower`."""
    ranks, chance = np.repeat(np.arange(len(told.ranks)), len(steps)), np.random.default_rng(0)
    planned_s = chance.uniform(0.5, 0.6, len(ranks))
    measured_s = planned_s * np.array(slower)[ranks]
    rows = plan_rows(len(ranks), np.tile(steps, len(slower)), planned_s, rank=ranks, measured_s=measured_s, elapsed_s=1)
    told.tables.plans = rows.tobytes()
    return told


def batch(job, *, crashed=None, size=3):
    """Each rank has a run of its own, named as in job-0."""
    builder = BatchBuilder("node-a")
    for rank in range(size):
        blocked = crashed not in (None, rank)
        state = {"liveness": wire.LIVENESS_ALIVE, "quiet_ns": 20 * 10**9 * blocked, "flags": STANDSTILL * blocked}
        if rank == crashed:
            state = {"liveness": wire.LIVENESS_DEAD, "liveness_ns": 20 * 10**9}
            state |= {"ending": wire.ENDING_EXCEPTION, "exception": "ValueError"}
        builder.add_rank(
            process=int.from_bytes(hashlib.sha256(f"{job}-{rank}".encode()).digest()[:8]),
            identity=wire.Identity(job=job, rank=rank, world_size=size, run=f"{job}-{rank}"),
            memberships=[wire.Membership(number=1, id=7, local_rank=rank, size=size)],
            **state,
        )
        builder.add_position(4, blocked=blocked)
    return builder.build()
