"""Many callers at once, the analyzer's limits on them, and an agent's way back after a break."""

import asyncio
import contextlib
import logging
import queue
import select
import socket

import grpc
import pytest

from ccld_analyzer.service import grpc_service
from ccld_probe.agent.uplink import stream as _uplink
from ccld_probe.agent.uplink.backoff import STEADY_AFTER_S, Backoff
from ccld_probe.agent.uplink.stream import Uplink
from ccld_proto.v1 import telemetry_pb2 as wire
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerStub
from support.lab import TIMEOUT_S, wait_for
from support.served import held, serving, stub


@pytest.fixture
def server():
    with serving(http=None) as server:
        yield server


def test_thousands_of_calls_that_come_during_a_review_are_all_served(server, monkeypatch):
    async def call_at_once():
        async with grpc.aio.insecure_channel(str(server.grpc_address), _uplink.CHANNEL_OPTIONS) as channel:
            await channel.channel_ready()
            with held(monkeypatch):
                calls = [AnalyzerStub(channel).Stream() for _ in range(2048)]
                await asyncio.gather(*(call.done_writing() for call in calls))
            return await asyncio.gather(*(call.read() for call in calls))

    assert all(request.says_farewell for request in asyncio.run(call_at_once()))


def test_a_caller_past_the_limit_is_told_so_and_gets_in_when_there_is_room(server, monkeypatch):
    monkeypatch.setattr(grpc_service, "MAX_CALLS", 1)
    silence = queue.SimpleQueue()
    with stub(server) as analyzer:
        for kind, call in (
            ("agents", lambda: analyzer.Stream(iter(silence.get, None))),
            ("watchers", lambda: analyzer.Watch(wire.WatchRequest(run="run"))),
        ):
            next(first := call())
            with pytest.raises(grpc.RpcError, match=f"(?s)RESOURCE_EXHAUSTED.*1 {kind} already"):
                next(call())
            first.cancel()
            wait_for(lambda call=call: answers(call()))
    for _ in range(100):
        silence.put(None)


def answers(call):
    with contextlib.suppress(grpc.RpcError):
        return next(call) is not None


def test_a_message_that_is_too_large_is_refused_with_the_limit(server):
    with stub(server) as analyzer:
        with pytest.raises(grpc.RpcError, match=str(grpc_service.MAX_MESSAGE_BYTES)):
            list(analyzer.Stream(iter([wire.Batch(host="x" * grpc_service.MAX_MESSAGE_BYTES)])))
        with pytest.raises(grpc.RpcError, match="too long"):
            list(analyzer.Watch(wire.WatchRequest(run="x" * 2000)))


def test_the_analyzer_ends_quietly_under_its_callers(server, caplog):
    uplink = Uplink(str(server.grpc_address))
    stream = uplink.stream(TIMEOUT_S)
    with stub(server) as analyzer:
        next(watch := analyzer.Watch(wire.WatchRequest(run="run")))
        server.close()
        assert watch.code() != grpc.StatusCode.OK and stream.ended.wait(TIMEOUT_S)
    uplink.close(TIMEOUT_S)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_waits_double_up_to_a_cap_differ_between_agents_and_start_again_after_a_steady_stream():
    agents = [Backoff() for _ in range(200)]
    for lasted_s, usual_s in [(0, 0.2), (0, 0.4), (1, 0.8), (0, 1.6), (0, 2), (0, 2), (STEADY_AFTER_S, 0.2)]:
        shares = [agent.wait_s(lasted_s) / usual_s for agent in agents]
        assert 0.5 <= min(shares) < 0.8 and 1.2 < max(shares) <= 1.5


def test_a_batch_that_is_refused_on_every_stream_is_told_of_once(server, caplog):
    caplog.set_level(logging.INFO, "ccld.agent")
    uplink = Uplink(str(server.grpc_address))
    for _ in range(3):
        stream = uplink.stream(TIMEOUT_S)
        stream.send([wire.Batch(tables=wire.Tables(marks=bytes(25)))])
        assert stream.ended.wait(TIMEOUT_S)
    uplink.warn_of_outage()
    uplink.close(TIMEOUT_S)
    _, refusal = (record.message for record in caplog.records if record.name == "ccld.agent")
    assert "whole rows" in refusal


def test_an_outbox_that_the_analyzer_does_not_drain_ends_its_stream(server, monkeypatch):
    uplink = Uplink(str(server.grpc_address))
    stream = uplink.stream(TIMEOUT_S)
    with held(monkeypatch):
        for _ in range(4 * _uplink.MAX_BATCHES_WAITING):
            stream.send([wire.Batch(host="x" * 100_000)])
            assert stream.outbox.qsize() <= _uplink.MAX_BATCHES_WAITING + 1
        assert stream.ended.wait(TIMEOUT_S)
    assert uplink.stream(TIMEOUT_S) not in (stream, None) and uplink.close(TIMEOUT_S)


def test_a_link_that_is_cut_without_a_word_is_noticed(server, monkeypatch):
    hurried = [(name, value // 5 if value == 10_000 else value) for name, value in _uplink.CHANNEL_OPTIONS]
    monkeypatch.setattr(_uplink, "CHANNEL_OPTIONS", hurried)
    with socket.create_server(("127.0.0.1", 0)) as relay:
        uplink = Uplink(f"127.0.0.1:{relay.getsockname()[1]}")
        with relay.accept()[0] as agent, socket.create_connection(server.grpc_address) as analyzer:

            def pass_on():
                for source in select.select([agent, analyzer], [], [], 0)[0]:
                    (analyzer if source is agent else agent).sendall(source.recv(1 << 16))
                return uplink.stream()

            assert wait_for(pass_on).ended.wait(30)  # gRPC's own limit for a ping is a minute
        uplink.close(TIMEOUT_S)
