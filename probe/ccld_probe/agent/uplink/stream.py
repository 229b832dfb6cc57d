"""The agent's gRPC stream to the analyzer, which reconnects whenever it breaks."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Set

import grpc

from ccld_proto.v1 import telemetry_pb2 as wire
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerStub

from .backoff import STEADY_AFTER_S, Backoff
from .credentials import NO_CREDENTIALS, Credentials
from .explanations import outage, partial_refusal, refusal

_log = logging.getLogger("ccld.agent")

# An analyzer that is starting or restarting is not worth a warning.
_WARN_AFTER_OUTAGE_S = 5.0
# A report is seldom more than one batch, and the agent skips reports while any waits.
MAX_BATCHES_WAITING = 16
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # a cluster's http_proxy is for outside traffic
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),  # gRPC adds the jitter
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit another's wait
    # A link that dies silently is noticed within the sum of the next two times.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 64 << 20),
)


def open_channel(address: str, credentials: Credentials = NO_CREDENTIALS) -> grpc.Channel:
    return credentials.channel(address, CHANNEL_OPTIONS)


class Stream:
    """One gRPC call to the analyzer: the batches that wait to be sent, and the analyzer's latest request."""

    def __init__(self) -> None:
        self.outbox: queue.SimpleQueue[wire.Batch | None] = queue.SimpleQueue()
        self.request = wire.Request()
        self.accepted_ns = time.monotonic_ns()
        self.farewell = threading.Event()
        self.delivered = False
        self.ended = threading.Event()
        self.cancel: Callable[[], object] = lambda: None
        self._last_receipt = 0
        self._receipts: dict[int, int] = {}  # by process, the receipt that covers its death

    def send(self, batches: Iterable[wire.Batch]) -> None:
        if self.outbox.qsize() >= MAX_BATCHES_WAITING:
            self.cancel()  # batches hold changes, so none may be dropped; a new stream sends everything again
            return
        for batch in batches:
            batch.stream_age_ns = time.monotonic_ns() - self.accepted_ns
            self.outbox.put(batch)

    def ask_for_receipt(self, batch: wire.Batch, reported_dead: Set[int]) -> None:
        """Ask the analyzer to confirm `batch` if it ends a report of a new death. A sent batch can still be lost."""
        if reported_dead - self._receipts.keys():
            self._last_receipt = batch.receipt = self._last_receipt + 1
        self._receipts = {process: self._receipts.get(process, self._last_receipt) for process in reported_dead}

    def confirmed_dead(self) -> set[int]:
        """Return the dead processes that the analyzer no longer needs. While it refuses some ranks, return none."""
        request = self.request  # once, because another thread replaces it
        receipt = 0 if request.refusal else request.receipt
        return {process for process, number in self._receipts.items() if number <= receipt}.difference(request.keep)


class Uplink:
    """Keeps a stream to the analyzer open from its own thread, and logs why if it cannot."""

    def __init__(self, address: str, credentials: Credentials = NO_CREDENTIALS) -> None:
        self.address, self._credentials = address, credentials
        self._latest = Stream()  # accepted or not
        self._stream: Stream | None = None
        self._accepted = threading.Event()
        self._closed = threading.Event()
        self._down_since = time.monotonic()
        self._failure = ""  # gRPC's message for the last call that did not reach the analyzer
        self._warned = False
        self._refusals: set[grpc.StatusCode] = set()  # logged since the last steady stream
        self._thread = threading.Thread(target=self._keep_streaming, name="ccld-uplink", daemon=True)
        self._thread.start()

    def stream(self, timeout_s: float = 0) -> Stream | None:
        """Return the stream that the analyzer has accepted, or None if there is none within the timeout."""
        self._accepted.wait(timeout_s)
        stream = self._stream
        if stream is None and time.monotonic() - self._down_since > _WARN_AFTER_OUTAGE_S:
            self.warn_of_outage()
        return stream

    def warn_of_outage(self) -> None:
        if not self._warned:
            self._warned = True
            _log.warning("%s", outage(self.address, self._failure, self._credentials))

    def close(self, timeout_s: float) -> bool:
        """End the stream, and return whether the analyzer confirmed that it received everything."""
        self._closed.set()
        stream = self._stream
        if stream is not None:
            stream.outbox.put(None)
            stream.ended.wait(timeout_s)
        self._latest.cancel()
        self._thread.join(timeout_s)
        return stream is not None and stream.delivered

    def _keep_streaming(self) -> None:
        backoff = Backoff()
        while not self._closed.is_set():
            stream = self._latest = Stream()
            # A new channel connects at once and reports why it cannot. A reused one would wait silently.
            with contextlib.closing(open_channel(self.address, self._credentials)) as channel:
                lasted_s = self._receive(stream, channel)
            if self._stream is not None:
                if not self._refusals:  # the analyzer has gone away, and may be back in a moment
                    backoff = Backoff()
                self._accepted.clear()
                self._down_since, self._stream = time.monotonic(), None
            stream.outbox.put(None)
            stream.farewell.set()
            stream.ended.set()
            self._closed.wait(backoff.wait_s(lasted_s))

    def _receive(self, stream: Stream, channel: grpc.Channel) -> float:
        """Receive the analyzer's requests until the stream ends. Return how long it lasted once accepted."""
        call = AnalyzerStub(channel).Stream(iter(stream.outbox.get, None), metadata=self._credentials.metadata)
        stream.cancel = call.cancel
        if self._closed.is_set():  # `close` ran before there was a call to cancel
            call.cancel()
        accepted_at = None
        with contextlib.suppress(grpc.RpcError):
            for request in call:
                if request.refusal and not stream.request.refusal:
                    _log.warning("%s", partial_refusal(self.address, request.refusal))
                stream.request = request
                if request.farewell:
                    stream.farewell.set()
                if accepted_at is None:
                    accepted_at = time.monotonic()
                    self._accept(stream)
            stream.delivered = True
        lasted_s = 0 if accepted_at is None else time.monotonic() - accepted_at
        if lasted_s >= STEADY_AFTER_S:
            self._refusals.clear()
            self._warned = False
        self._explain(call.code(), call.details() or "")
        return lasted_s

    def _accept(self, stream: Stream) -> None:
        stream.accepted_ns = time.monotonic_ns()
        # A token is checked before a stream is accepted, but a batch may be refused again in a moment.
        self._refusals.discard(grpc.StatusCode.UNAUTHENTICATED)
        if not self._refusals:
            _log.info("Streaming to the analyzer at %s.", self.address)
            self._warned = False
        self._stream = stream
        self._accepted.set()

    def _explain(self, code: grpc.StatusCode, details: str) -> None:
        _log.debug("The stream ended: %s, %s", code, details)
        if (message := refusal(self.address, code, details)) is None:
            if not self._closed.is_set():
                self._failure = details
        elif code not in self._refusals:
            self._refusals.add(code)
            self._warned = True
            _log.warning("%s", message)
