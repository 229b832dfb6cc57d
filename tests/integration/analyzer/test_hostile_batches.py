"""Whatever a stream says, the analyzer refuses it with a reason or takes it in, and its other jobs are unharmed."""

import functools
import logging
import os
import random

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ccld.simulation.cluster.faults import Injection
from ccld.simulation.cluster.state import Cluster
from ccld.simulation.telemetry.agents import Agents
from ccld_analyzer.ingest import limits
from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.ingest.inbox import Inbox
from ccld_analyzer.monitor.ledger import Ledger
from ccld_analyzer.monitor.views.time_sheet import time_sheet
from ccld_analyzer.schema.report import JobSummary
from ccld_analyzer.schema.time_report import TimeReport
from ccld_analyzer.schema.verdicts import Verdict
from ccld_analyzer.service.downlinks import Downlinks
from ccld_proto import tables as layout
from ccld_proto.v1 import telemetry_pb2 as wire
from support import served
from support.lab import verdict, wait_for

EXAMPLES = int(os.environ.get("CCLD_TEST_EXAMPLES", "40"))
FAULTS = ("not_entered/exited", "inconsistent/deadlock", "hardware_fault/link", "mixed_slow/straggler")
EDGES = (0, 1, 2, 3, 7, 10, 11, 15, 16, 255, 2**20, 2**21 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1)


@functools.cache
def stream(fault):
    """For each second, the bytes that a simulated job's two agents send."""
    agents = Agents(Cluster(16, 0, Injection(Verdict(fault), 3, after_s=1)), "hostile")
    for host in agents.hosts:
        agents.receive(host, wire.Request())
    seconds = [[one for _, batches in agents.batches(now) for one in batches] for now in range(1, 2)]
    processes = [update.process for batch in seconds[0] for update in batch.ranks]
    calls = [wire.Calls(process=process, communicator=2, after=1, last=9) for process in processes[:2]]
    for host in agents.hosts:
        agents.receive(host, wire.Request(examine=processes[:4], survey=processes, calls=calls))
    seconds += [[one for _, batches in agents.batches(now) for one in batches] for now in range(2, 10)]
    return [[batch.SerializeToString() for batch in second] for second in seconds]


def spoil_table(chance, tables):
    if chance.random() < 0.1:
        row = layout.CPU.rows({chance.randrange(12): chance.choices(EDGES, k=3)}).tobytes()
        tables.declared[chance.choice(["cpu", "unknown"])] = chance.choice([row, row * 2, row[1:]])
    name = chance.choice(list(layout.LAYOUTS))
    kind, data = layout.LAYOUTS[name], getattr(tables, name)
    rows = np.frombuffer(data[: len(data) // kind.itemsize * kind.itemsize] or bytes(3 * kind.itemsize), kind).copy()
    column, some = (
        chance.choice(kind.names),
        chance.choice([chance.randrange(len(rows)), slice(None), slice(0, None, 2)]),
    )
    rows[column][some] = np.array(chance.choice(EDGES), np.uint64).astype(kind[column])
    other = chance.choice([rows] * 6 + [rows[::-1], rows[1:], np.tile(rows, 2)])
    setattr(tables, name, chance.choice([other.tobytes()] * 8 + [chance.randbytes(rows.nbytes), data[1:]]))


def spoil(chance, message):
    """One field anywhere in it, set or not."""
    if isinstance(message, wire.Tables):
        return spoil_table(chance, message)
    present = [field for field, _ in message.ListFields()]
    field = chance.choice(present * 4 + list(message.DESCRIPTOR.fields))
    value = getattr(message, field.name)
    if field.message_type:
        if not field.is_repeated:
            spoil(chance, value)
        elif not field.message_type.GetOptions().map_entry:
            spoil(chance, chance.choice(value) if value and chance.random() < 0.8 else value.add())
        return
    new = chance.choice(["", "\0\x1b[2J", "é" * 999, "10.0.0.1"] if field.type == field.TYPE_STRING else EDGES)
    new = {field.TYPE_BOOL: bool(new), field.TYPE_DOUBLE: chance.choice([1e-9, float("nan")])}.get(field.type, new)
    try:
        if not field.is_repeated:
            setattr(message, field.name, new)
        elif value:
            value[chance.randrange(len(value))] = new
        else:
            value.append(new)
    except ValueError:  # too large for the field
        spoil(chance, message)


def spoilt(chance, data, rate):
    batch = wire.Batch.FromString(data)
    while chance.random() < rate:
        spoil(chance, batch.tables if batch.HasField("tables") and chance.random() < 0.6 else batch)
    data = bytearray(batch.SerializeToString())
    if chance.random() < 0.1:
        data[chance.randrange(len(data))] = chance.randrange(256)
    return bytes(data)


@pytest.mark.filterwarnings("error")
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=HealthCheck,
    phases=[Phase.generate],
)
@given(st.sampled_from(FAULTS), st.sampled_from([0.5, 0.8, 0.95]), st.integers(0, 2**32))
def test_a_spoilt_stream_raises_nothing_and_harms_no_other_job(caplog, monkeypatch, fault, rate, seed):
    monkeypatch.setattr(logging.getLogger("ccld.analyzer.peers"), "filters", [])
    chance, attempts, ledgers, downlinks = random.Random(seed), Attempts(), {}, Downlinks()
    inbox, downlink = Inbox(attempts), downlinks.open()
    for now, second in enumerate(stream(fault), 1000):
        inbox.take(served.batch("other", crashed=1 if now > 1000 else None), now)
        for data in second:
            try:
                batch = wire.Batch.FromString(spoilt(chance, data, rate * (now > 1000 or chance.random() < 0.3)))
                inbox.take(batch, now)
                downlinks.note_batch(downlink, batch)
            except (DecodeError, limits.BadBatch):
                continue
        inbox.settle(now)
        for attempt in attempts:
            ledgers.setdefault(attempt, Ledger(attempt.job, attempt.launch)).review(now, 1e9, ended=attempt.over)
            report = time_sheet(attempt.job, ledgers[attempt].diagnoses, ledgers[attempt].costs_s, now, 1e9).report(
                JobSummary()
            )
            assert TimeReport.model_validate_json(report.model_dump_json()) == report  # so every figure is a number
        downlinks.ask((attempt, ledger.requests) for attempt, ledger in ledgers.items())
    assert not caplog.text
    found = {attempt.job.key: [one.model_dump() for one in ledger.diagnoses] for attempt, ledger in ledgers.items()}
    assert [verdict(one) for one in found["other"]] == [("not_entered/exited", [1], [])]


@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        (wire.Batch(ranks=[wire.RankUpdate(process=1)]), "predates the first release"),
        (wire.Batch(tables=wire.Tables(marks=bytes(25))), "whole rows of 24 bytes"),
        (wire.Batch(tables=wire.Tables(ranks=bytes(layout.RANK.itemsize * 4097))), "at most 4096 ranks"),
        (
            wire.Batch(ranks=[wire.RankUpdate(identity=wire.Identity(job="j", rank=4, world_size=4))], tables={}),
            "world size",
        ),
    ],
)
def test_a_bad_batch_is_refused_with_its_reason_and_the_analyzer_goes_on(batch, reason):
    with served.serving(http=None) as server, served.stub(server) as stub:
        with pytest.raises(grpc.RpcError, match=reason):
            list(stub.Stream(iter([batch])))
        assert len(list(stub.Stream(iter([wire.Batch()])))) == 1


@pytest.mark.parametrize(
    ("limit", "most", "words"), [("MAX_ATTEMPTS", 1, "1 jobs"), ("MAX_TRACKED_RANKS", 3, "3 ranks")]
)
def test_a_full_analyzer_turns_a_new_job_away_and_keeps_its_neighbour(monkeypatch, limit, most, words):
    monkeypatch.setattr(limits, limit, most)
    with served.serving() as server, served.stub(server) as stub, served.streaming(stub) as (send, requests):
        send(served.batch("first"))
        send(served.batch("second"))
        assert words in next(request.refusal for request in requests if request.refusal)
        send(served.batch("first", crashed=2))
        (found,) = wait_for(lambda: served.get(server, "/v1/diagnoses").json()["diagnoses"])
        assert (found["job"], verdict(found)) == ("first", ("not_entered/exited", [2], []))
        with pytest.raises(grpc.RpcError, match=f"RESOURCE_EXHAUSTED(?s:.*)tracks {words} already"):
            list(stub.Stream(iter([served.batch("third")])))
