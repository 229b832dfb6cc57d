"""The gRPC endpoint for agents and for `ccld run`.

Its handlers take raw bytes, so that no message is read or parsed before the caller's token is checked.
"""

import asyncio
import contextlib
import logging
import urllib.parse
from collections.abc import AsyncIterator, Collection
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ccld_proto.v1 import telemetry_pb2 as wire

from ..access import AccessPolicy, why_not_own_user
from ..ingest.limits import MAX_MESSAGE_BYTES, BadBatch, NoRoom
from ..ingest.parsing import parse_batch
from ..peer_log import RateLimitFilter, peer_log
from ..socket_owner import Ip, client_uid, plain_ip
from .analyzer import Analyzer
from .downlinks import Downlink
from .lag import Lag, lag_histogram
from .watchers import Watchers

# The max streams from agents, and also the max watchers. A node has one stream, and each `ccld run` adds one of each.
MAX_CALLS = 8192
# A run's name has 32 characters, and is kept for as long as it is watched.
_MAX_WATCH_REQUEST_BYTES = 1024
# The health check fails after this long with no review. Overload delays reviews by seconds, and must not fail it.
STUCK_AFTER_S = 30.0

# gRPC logs each exception of a handler, and an agent could cause the same one with every new stream.
logging.getLogger("grpc._cython.cygrpc").addFilter(RateLimitFilter())


def server_options(max_connections: int) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 0),  # or two analyzers on one port would each get half of a job
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # No compression. Agents use none, and a few kilobytes of it would expand to the limit or beyond.
        ("grpc.compression_enabled_algorithms_bitset", 1),
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        ("grpc.http2.max_pings_without_data", 0),
        # After a restart every agent calls at once, and gRPC would cancel calls once 1,000 wait for the event loop.
        ("grpc.server.max_pending_requests", MAX_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_CALLS),
        # Keeps the window of a call that is not being read at 64 KiB. With probing it grows to megabytes.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.enable_channelz", 0),  # statistics for each connection, which nothing reads
        # These limit what a caller with no token can use up.
        ("grpc.max_allowed_incoming_connections", max_connections),
        ("grpc.server_handshake_timeout_ms", 20_000),
        ("grpc.max_connection_idle_ms", 30_000),
    ]


class GrpcService:
    def __init__(self, analyzer: Analyzer, policy: AccessPolicy, page_url: str) -> None:
        self._analyzer, self._clock, self._policy = analyzer, analyzer.clock, policy
        self._watchers, self._reviewed = Watchers(analyzer, page_url), asyncio.Condition()
        self.listening_on: Collection[tuple[Ip, int]] = ()  # for finding a caller's user
        self._calls = {"agents": 0, "watchers": 0}
        self.received_bytes = 0
        self.lags = lag_histogram()
        self.refusals = dict.fromkeys(("token", "bad_message", "no_room"), 0)
        self._reviewed_at = self._clock.monotonic()

    @property
    def review_age_s(self) -> float:
        return self._clock.monotonic() - self._reviewed_at

    def stuck_s(self) -> float:
        """Return the time since the last review if reviews have stopped, and otherwise 0."""
        return age_s if (age_s := self.review_age_s) > STUCK_AFTER_S else 0.0

    def handlers(self) -> Any:
        # On the wire a unary request is a stream of one. Declared unary, it would be read before the handler runs.
        methods = {"Stream": self._stream, "Watch": self._watch}
        return grpc.method_handlers_generic_handler(
            wire.DESCRIPTOR.services_by_name["Analyzer"].full_name,
            {name: grpc.stream_stream_rpc_method_handler(method) for name, method in methods.items()},
        )

    async def notify_callers(self) -> None:
        """After a review, send watchers their new verdicts, and wake the calls that wait for a review."""
        self._reviewed_at = self._clock.monotonic()
        try:
            self._watchers.notify()
        except Exception:  # later verdicts must still be sent
            peer_log.exception("Verdicts could not be sent. Please report this as a bug.")
        async with self._reviewed:
            self._reviewed.notify_all()

    async def _stream(self, _: object, context: Any) -> None:
        async with self._admitted(context, "agents"):
            downlink = self._analyzer.downlinks.open()
            reading = asyncio.create_task(self._read(context, downlink, Lag(self._clock.monotonic())))
            reading.add_done_callback(lambda _: downlink.changed.set())
            try:
                await context.write(wire.Request(says_farewell=True, takes_tables=True).SerializeToString())
                while await downlink.changed.wait() and not reading.done():
                    downlink.changed.clear()
                    await context.write(downlink.request.SerializeToString())
                if refusal := reading.result():
                    raise refusal
            except BadBatch as error:
                self.refusals["bad_message"] += 1
                peer_log.warning("Refused a batch from %s: %s.", context.peer(), error)
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except NoRoom as error:
                await _refuse_for_room(context, str(error))
            finally:
                reading.cancel()
                self._analyzer.downlinks.close(downlink)

    async def _read(self, context: Any, downlink: Downlink, lag: Lag) -> Exception | None:
        """Read an agent's batches until its stream ends. If a batch is refused, stop and return the error."""
        while (message := await context.read()) is not grpc.aio.EOF:
            try:
                leaving = self._take(message, downlink, lag)
            except (BadBatch, NoRoom, DecodeError) as error:
                return type(error)(str(error))  # a traceback would hold the batch until the next garbage collection
            del message  # or every stream would hold its last one
            if leaving:
                await self._next_review()
                downlink.confirm_leaving()
        return None

    def _take(self, message: bytes, downlink: Downlink, lag: Lag) -> bool:
        """Pass one batch to the analyzer, and return whether its agent is about to exit."""
        self.received_bytes += len(message)
        batch = parse_batch(message)
        self.lags.observe(lag_s := lag.of(batch.stream_age_ns, self._clock.monotonic()))
        refusal = self._analyzer.take(batch, lag_s)
        self._analyzer.downlinks.note_batch(downlink, batch)
        if refusal:
            self.refusals["no_room"] += 1
            # If none of its ranks is tracked, end the stream. The agent retries, and gets in once there is room.
            known = map(self._analyzer.attempts.find, downlink.processes)
            if not any(found and not found[0].over for found in known):
                raise NoRoom(refusal)
            peer_log.warning("Some ranks of %r are not tracked: %s.", batch.host[:200], refusal)
            downlink.refuse(refusal)
        return batch.leaving

    async def _watch(self, _: object, context: Any) -> None:
        async with self._admitted(context, "watchers"):
            message = await context.read()
            if message is grpc.aio.EOF:
                return
            if len(message) > _MAX_WATCH_REQUEST_BYTES:
                del message  # or the abort's traceback would hold it
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the run's name is too long")
            request = wire.WatchRequest.FromString(message)
            watcher = self._watchers.open(request)
            try:
                if request.once:
                    if not await self._watchers.review_now():
                        await self._next_review()
                    await context.write(self._watchers.last_news(request.run).message)
                    return
                while True:
                    await context.write(watcher.news.message)
                    await watcher.changed.wait()
                    watcher.changed.clear()
            finally:
                self._watchers.close(watcher)

    async def _next_review(self) -> None:
        reviews = self._analyzer.reviews
        async with self._reviewed:
            await self._reviewed.wait_for(lambda: self._analyzer.reviews != reviews)

    @contextlib.asynccontextmanager
    async def _admitted(self, context: Any, kind: str) -> AsyncIterator[None]:
        if why := self._why_not_admitted(context):
            self.refusals["token"] += 1
            peer_log.warning("Refused a call from %s: %s.", context.peer(), why)
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, why)
        if self._calls[kind] >= MAX_CALLS:
            self.refusals["no_room"] += 1
            await _refuse_for_room(context, f"this analyzer serves {MAX_CALLS} {kind} already")
        self._calls[kind] += 1
        try:
            yield
        except DecodeError:
            self.refusals["bad_message"] += 1
            peer_log.warning("Refused a message from %s: it is not one of ccld's.", context.peer())
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the message is not one of ccld's")
        except grpc.aio.InternalError:
            pass  # a write to a peer that has just left, which gRPC would log with a traceback
        finally:
            self._calls[kind] -= 1

    def _why_not_admitted(self, context: Any) -> str:
        token = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
        if not self._policy.accepts(token.encode(errors="replace")):
            return "that is not the agents' token" if token else "this analyzer needs the agents' token"
        if self._policy.own_user_only and (why := why_not_own_user(self._caller_uid(context.peer()))):
            return f"with no token it {why}; start it with --agent-token-file, or with --insecure to admit all users"
        return ""

    def _caller_uid(self, peer: str) -> int | None:
        """Find the user of a peer such as ipv6:%5B::1%5D:40312. gRPC omits the local address, so each is tried."""
        host, _, port = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")
        try:
            client = plain_ip(host.strip("[]"))
        except ValueError:  # gRPC has no address for a connection that was reset at once
            return None
        found = {client_uid(client, int(port), *own) for own in self.listening_on if own[0].version == client.version}
        found.discard(None)
        return found.pop() if len(found) == 1 else None


async def _refuse_for_room(context: Any, why: str) -> None:
    peer_log.warning("Refused %s for lack of room: %s.", context.peer(), why)
    await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, why)
