"""A declared table reaches a job's state with no code on the way that knows its columns."""

import numpy as np
import pytest

from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.ingest.inbox import Inbox
from ccld_analyzer.ingest.limits import BadBatch
from ccld_probe.agent.ranks.node import Details, Node
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto import tables
from ccld_proto.v1 import telemetry_pb2 as wire
from support.batches import apply_batch, table


@pytest.fixture
def disk():
    yield tables.Table("disk", read_bytes="u8", busy_share="f4", errors="u1")
    del tables.DECLARED["disk"]


def encoded(jobs, readings, **options):
    """Return the batches of a host with one rank for each of `jobs`."""
    ranks = table(tables.RANK, [{"process": rank + 1} for rank in range(len(jobs))])
    details = [Details(wire.Identity(job=job, rank=rank), 0, []) for rank, job in enumerate(jobs)]
    empty = [np.empty(0, tables.LAYOUTS[name]) for name in ("positions", "peers", "paces", "timings", "marks", "flows")]
    return Encoder("node").encode(Node(0, ranks, details, *empty, None, readings=readings), **options)


def latest(attempts, declared):
    ranks = (rank for attempt in attempts for rank in attempt.job.ranks.values())
    return {rank.number: found for rank in ranks if (found := rank.latest(declared))}


def test_each_rank_has_its_latest_values_across_batches_and_jobs(disk):
    attempts, jobs = Attempts(), "ab" * 10
    for now, values in enumerate([{1: (5, 0.5, 1), 18: (6, 0.25, 2)}, {18: (2**63, 1, 300), 19: (-1, 0, 0)}]):
        for batch in encoded(jobs, {disk: disk.rows(values)}):
            apply_batch(attempts, wire.Batch.FromString(batch.SerializeToString()), now)
    assert latest(attempts, disk) == {
        1: {"read_bytes": 5, "busy_share": 0.5, "errors": 1, "received_at": 0},
        18: {"read_bytes": 2**63, "busy_share": 1, "errors": 255, "received_at": 1},
        19: {"read_bytes": 0, "busy_share": 0, "errors": 0, "received_at": 1},
    }
    assert not latest(attempts, tables.CPU)


def test_an_unknown_table_and_a_row_of_no_rank_are_skipped_and_a_partial_row_is_refused(disk):
    attempts, (batch,) = Attempts(), encoded("a", {})
    batch.tables.declared.update({"newer": b"\xff" * 7, "ranks": b"\xff", "disk": disk.rows({9: (1, 1, 1)}).tobytes()})
    apply_batch(attempts, batch, 0)
    assert len(list(attempts)) == 1 and not latest(attempts, disk)
    batch.tables.declared["disk"] += b"\0"
    with pytest.raises(BadBatch, match="table of disk does not hold whole rows of 15 bytes"):
        apply_batch(attempts, batch, 1)


def test_both_ends_drop_declared_tables_when_shedding_load(disk):
    attempts, readings = Attempts(), {disk: disk.rows({0: (1, 1, 1)})}
    assert not encoded("a", readings, shedding=True)[0].tables.declared
    inbox = Inbox(attempts)
    inbox.shedding = True
    inbox.take(*encoded("a", readings), 0)
    inbox.settle(0)
    assert not latest(attempts, disk)


@pytest.mark.parametrize("name", ["cpu", "ranks"])
def test_a_name_is_used_once(name):
    with pytest.raises(ValueError, match="already a table"):
        tables.Table(name, value="u8")
