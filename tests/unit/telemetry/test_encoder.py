"""What the encoder sends of a node's state."""

import dataclasses

import numpy as np
import pytest

from ccld_probe.agent.ranks.node import Details, Node, Standstill
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto import tables
from ccld_proto.v1 import telemetry_pb2 as wire


def table(dtype, ranks, each=1, **columns):
    rows = np.zeros(ranks * each, dtype)
    rows["rank"] = np.arange(ranks).repeat(each)
    for name, values in columns.items():
        rows[name] = np.resize(values, len(rows))
    return rows


def standstill(places, moved):
    pending, calls = np.zeros(len(places), tables.OPERATION), np.zeros(len(moved), tables.OPERATION)
    pending["rank"], calls["rank"], calls["communicator"] = places, moved["rank"], moved["communicator"]
    return Standstill(pending, calls, places[:1])


def node_of(processes, peers=2):
    count, ranks = len(processes), np.zeros(len(processes), tables.RANK)
    ranks["process"], ranks["liveness"] = processes, wire.LIVENESS_ALIVE
    memberships = [wire.Membership(number=number, id=number, size=64) for number in (1, 2)]
    return Node(
        now_ns=10,
        ranks=ranks,
        details=[Details(wire.Identity(job="job", rank=process), 3, memberships) for process in processes],
        positions=table(tables.POSITION, count, 2, communicator=[1, 2], calls=np.repeat(processes, 2)),
        peers=table(tables.PEER, count, peers, communicator=1, peer=range(peers), sends=1),
        paces=table(tables.PACE, count, steps=1),
        timings=table(tables.TIMING, count, communicator=1, sequence=processes),
        marks=table(tables.MARK, count, communicator=1),
        flows=table(tables.FLOW, count, communicator=1),
        standstill=standstill,
    )


def rows(batch, name, *columns):
    return np.frombuffer(getattr(batch.tables, name), tables.LAYOUTS[name])[list(columns)].tolist()


def filled(batch):
    return {field.name for field, _ in batch.tables.ListFields()}


@pytest.fixture
def encoder():
    return Encoder("node")


def test_only_changes_are_told_even_when_ranks_change_places(encoder):
    (first,) = encoder.encode(node_of([1, 2, 3]))
    assert [(update.identity.age_ns, len(update.memberships)) for update in first.ranks] == [(7, 2)] * 3
    node = node_of([2, 3])
    node.positions["completed"][3] = node.peers["sends"][0] = 9
    (batch,) = encoder.encode(node)
    assert list(batch.ranks) == [wire.RankUpdate(process=1, withdrawn=True)]
    assert rows(batch, "positions", "rank", "communicator", "completed") == [(1, 2, 9)]
    assert rows(batch, "peers", "rank", "sends") == [(0, 9)] and not batch.tables.paces
    node.details[0] = dataclasses.replace(node.details[0], memberships=node.details[0].memberships[1:], exception="E")
    node.positions = node.positions[1:]
    (batch,) = encoder.encode(node)
    assert list(batch.ranks) == [wire.RankUpdate(process=2, liveness=wire.LIVENESS_ALIVE, forgotten=[1], exception="E")]
    assert filled(batch) == {"ranks", "timings", "marks", "flows"}


def test_a_standstill_is_told_once_with_the_peers_that_waited_for_it_and_a_death_is_the_last_word(encoder):
    node = node_of([1, 2], peers=9)
    assert len(rows(*encoder.encode(node), "peers", "peer")) == 18
    node.peers["sends"] = 2
    assert "peers" not in filled(*encoder.encode(node))
    node.ranks["flags"][1] = tables.STANDSTILL
    (batch,) = encoder.encode(node)
    assert rows(batch, "ranks", "flags") == [(0,), (tables.STANDSTILL | tables.UNCONFIRMED,)]
    assert rows(batch, "peers", "rank") == [(1,)] * 9
    assert rows(batch, "calls", "rank", "communicator") == [(1, 1), (1, 2)]
    assert rows(*encoder.encode(node), "ranks", "flags") == [(0,), (0,)]
    node.ranks["flags"], node.ranks["liveness"][1], node.positions["calls"][3] = (
        tables.STANDSTILL,
        wire.LIVENESS_DEAD,
        7,
    )
    assert rows(*encoder.encode(node), "calls", "rank", "communicator") == [(0, 1), (0, 2), (1, 2)]
    assert rows(*encoder.encode(node), "ranks", "process") == [(1,)]
    assert not encoder.encode(node_of([1]))[0].ranks


def test_what_is_shed_waits_or_is_left_out(encoder):
    node = node_of([1])
    node.tcp_flows = {0: [wire.Flow(port=1)]}
    (batch,) = encoder.encode(node, shedding=True)
    assert filled(batch) == {"ranks", "positions", "peers", "marks"} and not batch.ranks[0].flows
    (batch,) = encoder.encode(node)
    assert batch.tables.paces and batch.ranks[0].flows and not encoder.encode(node)[0].ranks


def test_a_new_stream_is_told_everything_and_who_was_withdrawn_meanwhile(encoder):
    encoder.encode(node_of([1, 2, 3]))
    encoder.encode(node_of([2, 3]))
    (batch,) = Encoder("node", earlier=Encoder("node", earlier=encoder)).encode(node_of([3]))
    (fresh,) = Encoder("node").encode(node_of([3]))
    assert batch.ranks[:2] == [wire.RankUpdate(process=process, withdrawn=True) for process in (1, 2)]
    assert (batch.ranks[2:], batch.tables) == (fresh.ranks[:], fresh.tables)


def test_rows_point_to_their_ranks_in_batches_of_16():
    encoder = Encoder("node")
    encoder.encode(node_of([100, 101, 102]))
    batches = encoder.encode(node_of(range(1, 41)))
    assert [len(batch.ranks) for batch in batches] == [16, 16, 11]
    timed = [
        (rows(batch, "ranks", "process")[rank][0], sequence)
        for batch in batches
        for rank, sequence in rows(batch, "timings", "rank", "sequence")
    ]
    assert timed == [(process, process) for process in range(1, 41)]
