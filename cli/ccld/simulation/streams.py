"""Keeps one gRPC connection and stream open for each simulated agent, and reconnects when it breaks."""

import asyncio
import contextlib
import math
import time
from typing import Any

import grpc

from ccld_probe.agent.uplink import explanations
from ccld_probe.agent.uplink.backoff import Backoff
from ccld_probe.agent.uplink.credentials import Credentials
from ccld_probe.agent.uplink.stream import CHANNEL_OPTIONS
from ccld_proto.v1 import telemetry_pb2 as wire
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerStub

from ..errors import BadInput
from ..output.messages import plain
from .telemetry.agents import Agents

# A gRPC server cancels calls once too many wait to be accepted.
_CALLING_AT_ONCE = 128
# An analyzer that started at the same time may not listen yet, and one that listens may be busy.
_STARTING_S, _CHECK_EVERY_S, _ANSWER_S = 3.0, 0.25, 15.0


class Streams:
    def __init__(self, address: str, credentials: Credentials, agents: Agents) -> None:
        self._address, self._credentials, self._agents = address, credentials, agents
        self.backed_up: set[int] = set()
        self._outboxes: dict[int, asyncio.Queue[list[wire.Batch]]] = {}
        self._accepted_ns: dict[int, int] = {}
        self._calling = asyncio.Semaphore(_CALLING_AT_ONCE)

    @property
    def accepted(self) -> int:
        return len(self._outboxes)

    def send(self, host: int, batches: list[wire.Batch]) -> None:
        self.backed_up.add(host)
        for batch in batches:
            batch.stream_age_ns = time.monotonic_ns() - self._accepted_ns[host]
        self._outboxes[host].put_nowait(batches)

    async def keep(self, host: int) -> None:
        """Keep a host's stream open until the analyzer has received the end of all its ranks."""
        backoff = Backoff()
        while True:
            accepted_at = math.inf
            # Like a real agent, open a new channel each time. A reused one would add its own backoff.
            async with self._credentials.channel(self._address, CHANNEL_OPTIONS, aio=True) as channel:
                try:
                    async with self._calling:
                        call = AnalyzerStub(channel).Stream(metadata=self._credentials.metadata)
                        request = await call.read()
                    accepted_at = time.monotonic()
                    if await self._follow(host, call, request):
                        return
                except grpc.aio.AioRpcError as error:
                    _raise_refusal(self._address, error)
            await asyncio.sleep(backoff.wait_s(max(time.monotonic() - accepted_at, 0)))

    async def _follow(self, host: int, call: Any, request: wire.Request) -> bool:
        self._outboxes[host], self._accepted_ns[host] = asyncio.Queue(), time.monotonic_ns()
        writing = asyncio.create_task(self._write(host, call))
        try:
            while request is not grpc.aio.EOF:
                self._agents.receive(host, request)
                request = await call.read()
            return self._agents.has_finished(host)
        finally:
            writing.cancel()
            self._agents.disconnect(host)
            self.backed_up.discard(host)
            del self._outboxes[host]

    async def _write(self, host: int, call: Any) -> None:
        outbox = self._outboxes[host]
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the reading task fails too
            while True:
                for batch in await outbox.get():
                    await call.write(batch)
                if self._agents.has_finished(host):
                    await call.done_writing()
                    return
                self.backed_up.discard(host)


async def check_analyzer(address: str, credentials: Credentials) -> None:
    """Open an empty stream to the analyzer, and raise BadInput if it is unreachable or refuses the stream."""
    until = time.monotonic() + _STARTING_S
    while True:
        async with credentials.channel(address, CHANNEL_OPTIONS, aio=True) as channel:
            try:
                await AnalyzerStub(channel).Stream(metadata=credentials.metadata, timeout=_ANSWER_S).read()
                return
            except grpc.aio.AioRpcError as error:
                _raise_refusal(address, error)
                cure = explanations.fix_for((error.details() or "").lower(), credentials)
        if time.monotonic() >= until:
            raise BadInput(f"cannot reach the analyzer at {address}. {cure}")
        await asyncio.sleep(_CHECK_EVERY_S)


def _raise_refusal(address: str, error: grpc.aio.AioRpcError) -> None:
    if cure := explanations.FIXES.get(error.code()):
        raise BadInput(f"the analyzer at {address} refuses the simulation ({plain(error.details())}). {cure}")
