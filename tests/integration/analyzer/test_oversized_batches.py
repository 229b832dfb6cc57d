"""A batch that would take gigabytes once parsed is refused, and the largest that an agent sends is not."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

from ccld_analyzer.ingest import inbox as _batches
from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.ingest.limits import MAX_MESSAGE_BYTES
from ccld_analyzer.ingest.parsing import parse_batch
from ccld_probe.agent.inspection import responder
from ccld_probe.agent.ranks.node import CALLS_SENT_PER_COMMUNICATOR, PENDING_SENT, Details, Node, Standstill
from ccld_probe.agent.ring import layout as ring
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_probe.agent.uplink.stream import open_channel
from ccld_proto import tables
from ccld_proto.v1 import telemetry_pb2 as wire
from support.lab import TIMEOUT_S


def field(number, content=b""):
    """A message, a string or a packed list, as on the wire."""

    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    return varint(number << 3 | 2) + varint(len(content)) + content


def many(part):
    return part * (15_000_000 // len(part))


SHAPES = {
    "ranks": lambda: many(field(2)),
    "examinations": lambda: many(field(7)),
    "lines of a stack": lambda: field(7, many(field(5))),
    "operations": lambda: field(9, many(field(5))),
    "events, spread over GPUs": lambda: field(11, many(field(1, field(2) * 20))),
    "entries of a map": lambda: field(11, field(2, many(field(4, field(1, b"a"))))),
    "declared tables": lambda: field(13, many(field(14, field(1, b"a")))),
    "a packed list": lambda: field(2, field(19, many(b"\0"))),
    "a list that is not packed": lambda: field(2, many(b"\x98\x01\0")),
    "unknown fields": lambda: many(b"\xf8\x07\0\x30\x01"),
    "unknown fields in a flat message": lambda: field(2, field(18, many(b"\x78\0\x08\x01"))),
}


def refusal(address, message, method="Stream", **options):
    with open_channel(address) as channel, pytest.raises(grpc.RpcError) as refused:
        list(channel.stream_stream(f"/ccld.v1.Analyzer/{method}")(iter([message]), timeout=TIMEOUT_S, **options))
    return refused.value.details()


def peak_mb(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10


def test_oversized_messages_are_refused_in_little_memory(lab):
    analyzer = lab.analyzer()
    before_mb, ranks = peak_mb(analyzer.process), SHAPES["ranks"]()
    for name, shape in SHAPES.items():
        assert "too large" in refusal(analyzer.grpc, shape()), name
        assert peak_mb(analyzer.process) - before_mb < 200, name
    assert "disabled" in refusal(analyzer.grpc, ranks, compression=grpc.Compression.Gzip)
    assert "larger than max" in refusal(analyzer.grpc, ranks * 2)
    assert "not one of ccld's" in refusal(analyzer.grpc, field(1, bytes(1 << 20)) + b"\xff")
    with ThreadPoolExecutor(4) as callers:  # none of these 40 may be kept once it is refused
        said = callers.map(lambda method: refusal(analyzer.grpc, ranks, method), ["Stream", "Watch"] * 20)
        assert all(re.search("too large|too long", words) for words in said)
    assert peak_mb(analyzer.process) - before_mb < 350
    assert analyzer.get("/healthz") == {"status": "ok"}


def test_large_answers_from_many_hosts_are_not_held_until_the_next_review(monkeypatch):
    applied = []
    monkeypatch.setattr(_batches, "apply_answers", lambda _, answers: applied.extend(host for _, host, _ in answers))
    inbox = _batches.Inbox(Attempts())
    for host in range(8):
        inbox.take(wire.Batch(host=str(host), examinations=[wire.Examination(stack=[""] * 300_000)]), 0)
    assert len(applied) >= 7


def rows(kind, ranks, each):
    """With large numbers, which take the most bytes in a message."""
    table = np.zeros(ranks * each, kind)
    for name in kind.names:
        table[name] = 1 << 40 if kind[name].itemsize == 8 else 1
    table["rank"] = np.repeat(np.arange(ranks), each)
    if "communicator" in kind.names:
        table["communicator"] = np.arange(len(table)) % ring.COMMUNICATOR_COUNT
    return table


def node_with_full_rings(calls_for_communicator, size=16):
    groups = ring.COMMUNICATOR_COUNT
    ranks = np.zeros(size, tables.RANK)
    ranks["process"], ranks["flags"], ranks["liveness"] = range(1, size + 1), tables.STANDSTILL, wire.LIVENESS_ALIVE
    details = [
        Details(
            wire.Identity(job="full", rank=rank, world_size=size),
            0,
            [wire.Membership(number=n, id=n + 1, local_rank=rank, size=size, name="n" * 63) for n in range(groups)],
        )
        for rank in range(size)
    ]
    peers = rows(tables.PEER, size, ring.PEER_COUNT)
    peers["peer"] = np.arange(len(peers)) % ring.PEER_COUNT // groups
    stuck = Standstill(
        rows(tables.OPERATION, size, 3 * PENDING_SENT), rows(tables.OPERATION, size, groups * calls_for_communicator)
    )
    positions, timings, marks = (rows(kind, size, groups) for kind in (tables.POSITION, tables.TIMING, tables.MARK))
    paces, flows = rows(tables.PACE, size, 1), rows(tables.FLOW, size, 16)
    return Node(0, ranks, details, positions, peers, paces, timings, marks, flows, lambda *_: stuck)


@pytest.mark.parametrize(("size", "calls"), [(16, 4), (4, 2 * CALLS_SENT_PER_COMMUNICATOR)])
def test_the_largest_batch_of_an_agent_is_within_the_limits(size, calls):
    (batch,) = Encoder("node-a").encode(node_with_full_rings(calls, size))
    answers = wire.Batch(
        calls=[wire.Calls(operations=[wire.Operation(call=1 << 20, hash=1)] * 2 * responder._CALLS_PER_BATCH)],
        surveys=[wire.Survey(links=[wire.Link(posted=1 << 20)] * ring.LINK_COUNT)] * 16,
        examinations=[wire.Examination(stack=["forward (site-packages/torch/nn/modules/module.py:1000)"] * 100)] * 512,
    )
    assert answers.ByteSize() > 0.95 * responder._BATCH_BYTES
    batch.MergeFrom(answers)
    assert batch.ByteSize() < MAX_MESSAGE_BYTES
    assert parse_batch(batch.SerializeToString()) == batch
