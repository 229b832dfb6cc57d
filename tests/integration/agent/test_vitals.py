"""What the agent sends for the diagnosis of slowdowns, from real ranks."""

import contextlib
import os
import sys
import time
from collections import Counter

import numpy as np
import pytest

from ccld_probe.agent.collectors.registry import Collectors
from ccld_probe.agent.ranks import sampling
from ccld_probe.agent.ranks.durations import OwnTimes, Predecessors
from ccld_probe.agent.ranks.link_flows import LinkFlows
from ccld_probe.agent.ranks.pace import Pace, PaceTotals
from ccld_probe.agent.ranks.rings import Rings
from ccld_probe.agent.ring import layout
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto import codes
from ccld_proto.tables import HAS_RUN_QUEUE
from ccld_proto.v1 import telemetry_pb2 as wire
from support.analyzers import AnalyzerWithoutDatabase
from support.batches import rows
from support.lab import wait_for
from support.system.network import INTERFACE

ALL_REDUCE = 1


class Node:
    """An agent without its uplink."""

    def __init__(self, lab):
        self._rings, self._collectors, self._encoder = Rings(lab.rings), Collectors(), Encoder("node")
        for part in (self._rings, self._collectors):
            lab.closing(contextlib.closing(part))

    def report(self):
        """The batch, and its updates by rank."""
        ranks = self._rings.read(time.monotonic())
        self._collectors.watch((), (rank.pid for rank in ranks if rank.is_busy))
        for rank in ranks:
            rank.tcp_flows = self._collectors.tcp_flows(rank.pid)
        (batch,) = self._encoder.batches(ranks, {})
        numbers = {rank.process: rank.identity.rank for rank in ranks if rank.identity}
        return batch, {numbers[update.process]: update for update in batch.ranks}


class Paced(Pace):
    """Fed as a rank's is."""

    def __init__(self):
        super().__init__()
        self._own_times = OwnTimes()

    def add(self, records, communicators, *, after_loss):
        super().add(self._own_times.of(records, communicators, after_loss=after_loss), after_loss=after_loss)


def finishes(**columns):
    records = np.zeros(max(map(np.size, columns.values())), layout.RECORD)
    for name, values in ({"kind": layout.RECORD_FINISH, "communicator": 1, "function": ALL_REDUCE} | columns).items():
        records[name] = values
    return records


def communicators(*clocks):
    table = np.zeros(len(clocks), layout.COMMUNICATOR)
    table["number"], table["clock"], table["timed"] = range(1, len(clocks) + 1), clocks, 1
    return table


def test_a_gloo_job_tells_its_steps_and_which_operations_overlap(lab):
    body = """
    from torch.distributed import _functional_collectives as functional
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
    for _ in range(3):  # DDP makes its buckets anew in the second
        model(torch.ones(4)).sum().backward()
    for _ in range(5):
        model(torch.ones(4)).sum().backward()
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).wait()
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        dist.all_reduce(torch.ones(3))
        for optimizer in optimizers:
            optimizer.step()
    print("done", flush=True)
    time.sleep(600)
    """
    for process in lab.gloo_job(2, body):
        process.until("done")
    node = Node(lab)
    batch, updates = node.report()
    for rank, pace in zip(rows(batch, "ranks"), rows(batch, "paces"), strict=True):
        assert (rank["steps"], pace["steps"], pace["operations"], pace["overlapping"]) == (10, 3, 15, 6)
        assert 0 < pace["longest_gap_ns"] <= pace["idle_ns"] < pace["clock_ns"]
        assert 0 < pace["longest_operation_ns"] <= pace["clock_ns"] - pace["idle_ns"]
        assert bool(rank["flags"] & HAS_RUN_QUEUE) == os.path.exists("/proc/self/schedstat")
    assert len(updates) == 2 and ALL_REDUCE in rows(batch, "timings")["function"]
    assert not node.report()[0].tables.paces


def test_both_ends_of_a_tcp_connection_between_hosts_are_sent(lab, hosts):
    hosts.cap(1, 20)
    lab.gloo_job(2, "while True: dist.all_reduce(torch.ones(50_000))", network=hosts)
    node, readings = Node(lab), {0: [], 1: []}

    def read_twice():
        for rank, update in node.report()[1].items():
            readings[rank] += update.flows
        return all(len(flows) >= 2 for flows in readings.values())

    wait_for(read_twice, lab.logs)
    near, (first, *_, last) = readings[0][-1], readings[1]
    assert (last.address, last.peer_address, last.interface) == (hosts.address(1), hosts.address(0), INTERFACE)
    assert (near.port, near.peer_port) == (last.peer_port, last.port) == (first.peer_port, first.port)
    assert first.clock_ns < last.clock_ns and first.bytes < last.bytes and first.busy_ns < last.busy_ns
    assert last.held_ns <= last.busy_ns


def test_an_nccl_link_is_sent_when_it_has_moved_with_the_send_in_flight(lab):
    body = """
    from support.scripts import fed_rank as nccl
    nccl.ring_steps(nccl.submit(), 3, "wire", 2, "wire")
    print("sending", flush=True)
    nccl.until("never")
    """
    lab.probed([sys.executable, lab.script(body)], RANK=0, WORLD_SIZE=3).until("sending")
    node = Node(lab)
    batch, updates = node.report()
    (flow,) = rows(batch, "flows")
    assert (flow["peer"], flow["channels"], flow["bytes"]) == (1, 1, 4 * 4096) and not updates[0].flows
    assert flow["busy_ns"] > lab.read_rings()[0].ring.links()["wire_ns"].max() > 0
    assert not node.report()[0].tables.flows


def test_a_send_in_flight_counts_even_by_the_clock_of_another_time_namespace():
    second = 10**9
    flows, links = LinkFlows(100 * second), np.zeros(2, layout.LINK)
    links["communicator"], links["route"] = 1, [5, 1 << 24 | 5]

    def busy_s(now_s, wire_s, since_s):
        links["bytes"] += 1
        links["wire_ns"], links["wire_since_ns"] = wire_s * second, since_s * second
        (flow,) = flows.read(links, communicators(1), now_s * second)
        return flow["busy_ns"] / flow["channels"] / second

    assert [busy_s(101, 0, 7), busy_s(102, 0, 7), busy_s(104, 0, 7), busy_s(105, 4, 0)] == [0, 1, 3, 4]


def test_a_duration_leaves_out_the_time_in_the_queue_across_reads():
    records = finishes(communicator=[1, 2, 1, 1], start_ns=[10, 15, 11, 12], end_ns=[20, 40, 25, 24])
    predecessors = Predecessors()
    rows = [*sampling.timings(records[:2], predecessors), *sampling.timings(records[2:], predecessors)]
    assert [row["duration_ns"] for row in rows] == [10, 25, 5, 0]


@pytest.mark.parametrize("counts", [(22,), (11, 11), (11, 3000), (3, 3, 3000)])
def test_a_communicator_with_few_operations_is_sent_whole(counts):
    parts = [finishes(communicator=number, sequence=np.arange(count) + 1) for number, count in enumerate(counts)]
    sent = Counter(sampling.timings(np.concatenate(parts), Predecessors())["communicator"].tolist())
    assert sent[0] == counts[0] and len(sent) == len(counts) and sent.total() <= sampling.TIMINGS_PER_READ


def steps_of_100_ns(count):
    """Each has a gap of 60, a collective of 30, a gap of 6, and a wait of 4 for a receive that was posted early."""

    def each_step(increase, *offsets):
        return (increase * np.arange(count)[:, None] + offsets).ravel()

    return finishes(
        communicator=each_step(0, 1, 2),
        function=each_step(0, ALL_REDUCE, codes.RECV),
        step=each_step(1, 0, 0),
        start_ns=each_step(100, 60, 1),
        end_ns=each_step(100, 90, 100),
        idle_ns=each_step(66, 60, 66),
        busy_ns=np.outer(np.arange(count) + 1, [30, 4]).ravel(),
    )


def pace_of(steps, reader, overlapping=0):
    each = {"clock_ns": 100, "idle_ns": 66, "longest_operation_ns": 30, "longest_gap_ns": 60, "operations": 2}
    totals = {name: value * steps for name, value in each.items()}
    return PaceTotals(reader=reader, steps=steps, overlapping=overlapping, **totals)


@pytest.mark.parametrize("reads", [1, 3, 20])
def test_pace_is_the_same_however_the_records_are_read(reads):
    pace = Paced()
    for part in np.array_split(steps_of_100_ns(10), reads):
        pace.add(part, communicators(0, 0), after_loss=False)
    assert pace.totals == pace_of(8, pace.totals.reader)


def test_pace_skips_steps_with_dropped_records_and_starts_afresh_on_another_clock():
    pace, records = Paced(), steps_of_100_ns(20)
    pace.add(records[:7], communicators(0, 0), after_loss=False)
    pace.add(records[11:20], communicators(0, 0), after_loss=True)
    reader = pace.totals.reader
    assert pace.totals == pace_of(2 + 3, reader)
    pace.add(records[20:], communicators(1, 1), after_loss=False)
    assert pace.totals.reader != reader and pace.totals == pace_of(8, pace.totals.reader, overlapping=16)


def test_hardware_is_sent_early_when_a_gpu_slows():
    encoder = Encoder("node")

    def is_sent(now, sm_mhz, reasons):
        batch, gpu = wire.Batch(), wire.GpuHealth(sm_mhz=sm_mhz, throttle_reasons=reasons)
        encoder.add_hardware([batch], wire.Hardware(gpus=[gpu]), now)
        return batch.HasField("hardware")

    assert is_sent(0, 2000, 0)
    assert not is_sent(3, 1850, 0x4)  # the power cap, which a busy GPU meets all the time
    assert is_sent(4, 1750, 0x4)
    assert not is_sent(5, 1750, 0x40)
    assert is_sent(6, 1750, 0x40)
    assert not is_sent(15, 1750, 0x40)


def test_thousands_of_short_lived_communicators_leave_nothing_behind_and_no_diagnosis(lab):
    body = """
    from support.scripts import fed_rank
    from ccld_probe.hook import _library as ring
    for lap in range(5):
        fed_rank.until(f"lap-{lap}-{fed_rank.rank}")
        for number in range(1000 * lap, 1000 * lap + 1000):
            group = ring.group_open(number + 1, fed_rank.rank, 2, b"short-lived")
            ring.end(ring.begin(group, 1, 8, 0, -1, 64), 0)
            ring.end(ring.begin(group, 10 + fed_rank.rank, 8, 0, 1 - fed_rank.rank, 64), 0)
            ring.group_close(group)
        print("ended", lap, flush=True)
    fed_rank.until("never")
    """
    command = [sys.executable, lab.script(body)]
    writers = [lab.probed(command, RANK=rank, WORLD_SIZE=2) for rank in range(2)]
    node, analyzer, known = Node(lab), AnalyzerWithoutDatabase(), {0: set(), 1: set()}
    for lap in range(5):
        # One rank at a time, so that for a moment the two rings share no short-lived communicator.
        for rank, writer in enumerate(writers):
            (lab.folder / f"lap-{lap}-{rank}").touch()
            writer.until(f"ended {lap}")
            batch, updates = node.report()
            analyzer.take(batch)
            analyzer.review()
            known[rank] -= set(updates[rank].forgotten)
            known[rank] |= {membership.number for membership in updates[rank].memberships}
            assert 1000 * lap + 1001 <= max(known[rank]) and len(known[rank]) <= layout.COMMUNICATOR_COUNT
    ((job, diagnoses),) = analyzer.summaries()
    assert (job.operations, job.dropped_records, list(diagnoses)) == (20_000, 0, [])
