"""What the agent sends for the diagnosis of slowdowns, from real ranks."""

import contextlib
import os
import sys
import time

from ccld_probe.agent.collectors.registry import Collectors
from ccld_probe.agent.ranks.rings import Rings
from ccld_probe.agent.ring import layout
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto.tables import HAS_RUN_QUEUE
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
