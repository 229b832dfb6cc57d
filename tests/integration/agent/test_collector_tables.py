"""A collector's table reaches a job's state, and a collector that fails or blocks costs only its own rows."""

import contextlib
import os
import threading
import time
from types import SimpleNamespace

import pytest

from ccld_analyzer.ingest.attempts import Attempts
from ccld_probe.agent.collectors import cpu
from ccld_probe.agent.collectors.registry import Collectors
from ccld_probe.agent.ranks.rings import Rings
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto.tables import CPU
from ccld_proto.v1 import telemetry_pb2 as wire
from support.batches import apply_batch
from support.lab import wait_for
from support.ring_files import copy_ring, lock


@pytest.fixture
def collectors(monkeypatch):
    """Yield collectors that have measured this process's CPU use."""
    monkeypatch.setattr(cpu.Cpu, "period_s", 0.05)
    monkeypatch.setattr(cpu, "_MIN_INTERVAL_S", 0.04)
    with contextlib.closing(Collectors()) as collectors:
        collectors.watch([os.getpid()], [])
        wait_for(collectors.tables)
        yield collectors


def test_the_cpu_collectors_readings_reach_the_rank_in_the_analyzer(collectors, lab):
    lab.rings.mkdir(exist_ok=True)
    process = lock(lab, copy_ring(lab.rings / "a.ring"))
    with contextlib.closing(Rings(lab.rings)) as rings:
        (rank,) = rings.read(time.monotonic())
        collectors.watch([os.getpid(), rank.pid], [])
        readings = wait_for(lambda: process.pid in (found := collectors.tables()).get(CPU, ()) and found)
        (batch,) = Encoder("node").batches([rank], {}, readings)
    attempts = Attempts()
    apply_batch(attempts, wire.Batch.FromString(batch.SerializeToString()), 7)
    (attempt,) = attempts
    used_millicores = readings[CPU][process.pid][0]
    expected = {"used_millicores": used_millicores, "threads": 1, "allowed_cores": len(os.sched_getaffinity(0))}
    assert attempt.job.ranks[0].latest(CPU) == expected | {"received_at": 7}


def test_a_process_that_computes_uses_cores(collectors):
    wait_for(lambda: sum(range(100_000)) and collectors.tables().get(CPU, {}).get(os.getpid(), [0])[0], every_s=0)


@pytest.mark.parametrize("fault", ["raises", "blocks"])
def test_a_faulty_collector_is_unhealthy_and_sends_no_stale_rows_until_it_recovers(collectors, monkeypatch, fault):
    released, collect = threading.Event(), cpu.Cpu.collect

    def faulty(self, pids):
        if not released.wait(None if fault == "blocks" else 0):
            raise OSError("broken")
        return collect(self, pids)

    monkeypatch.setattr(cpu.Cpu, "collect", faulty)
    wait_for(lambda: not collectors.health()["cpu"])
    assert not collectors.tables() and collectors.health()["tcp"]
    released.set()
    wait_for(lambda: collectors.health()["cpu"] and collectors.tables())


def test_a_collector_of_ranks_has_a_thread_only_while_there_are_ranks_and_outlasts_a_thread_limit(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def threads():
        return {thread.name for thread in set(threading.enumerate()) - others} & {"ccld cpu", "ccld tcp"}

    others = set(threading.enumerate())
    with contextlib.closing(Collectors()) as collectors:
        collectors.watch([], [])
        wait_for(lambda: collectors.polls)
        assert not threads()
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            collectors.watch([os.getpid()], [])
        assert not collectors.health()["cpu"]
        collectors.watch([os.getpid()], [])
        wait_for(lambda: collectors.health()["cpu"])
        assert threads() == {"ccld cpu"}
        collectors.watch([], [])
        wait_for(lambda: not threads())


def test_cpu_use_is_measured_across_frequent_polls_but_not_across_a_reused_pid(monkeypatch):
    collector, pid, stat = cpu.Cpu(), os.getpid(), cpu.proc.read_stat(os.getpid())

    def millicores(now, cpu_s, start_ticks=1):
        with monkeypatch.context() as patch:
            patch.setattr(cpu, "time", SimpleNamespace(monotonic=lambda: now))
            patch.setattr(cpu.proc, "read_stat", lambda _: stat._replace(cpu_s=cpu_s, start_ticks=start_ticks))
            return collector.collect([pid]).tables[CPU].get(pid, [None])[0]

    assert [millicores(now, 2 * now) for now in (0, 0.5, 1)] == [None, None, 2000]
    assert millicores(5, 100, start_ticks=2) is None
