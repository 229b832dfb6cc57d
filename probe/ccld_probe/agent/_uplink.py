"""The agent's stream to the analyzer, which is made again whenever it breaks."""

import logging
import queue
import threading
import time
from collections.abc import Iterable

import grpc

from ccld_proto.v1 import telemetry_pb2 as wire
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerStub

_log = logging.getLogger("ccld.agent")

RETRY_S = 0.5
# An analyzer that is starting beside us, or restarting, is not worth a warning.
_OUTAGE_WORTH_A_WARNING_S = 5.0
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # clusters set http_proxy for the way out, and this traffic stays inside
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),  # gRPC adds the jitter
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 64 << 20),
)


def open_channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, _CHANNEL_OPTIONS)


class Stream:
    def __init__(self) -> None:
        self.outbox: queue.SimpleQueue[wire.Batch | None] = queue.SimpleQueue()
        self.request = wire.Request()  # the analyzer's latest
        self.farewell = threading.Event()
        self.delivered = False
        self.ended = threading.Event()

    def send(self, batches: Iterable[wire.Batch]) -> None:
        for batch in batches:
            self.outbox.put(batch)


class Uplink:
    def __init__(self, address: str) -> None:
        self.address = address
        self._channel = open_channel(address)
        self._stream: Stream | None = None
        self._accepted = threading.Event()
        self._closed = threading.Event()
        self._down_since = time.monotonic()
        self._warned = False
        self._thread = threading.Thread(target=self._keep_streaming, name="ccld-uplink", daemon=True)
        self._thread.start()

    def stream(self, patience_s: float = 0) -> Stream | None:
        """The stream that the analyzer has accepted, if there is one."""
        self._accepted.wait(patience_s)
        stream = self._stream
        if stream is None and time.monotonic() - self._down_since > _OUTAGE_WORTH_A_WARNING_S:
            self.warn_of_outage()
        return stream

    def warn_of_outage(self) -> None:
        if not self._warned:
            self._warned = True
            _log.warning(
                "cannot reach the analyzer at %s, so there are no verdicts until it answers. Training is not "
                "affected. Check that `ccld analyzer` runs there.",
                self.address,
            )

    def close(self, patience_s: float) -> bool:
        """Whether the analyzer confirmed that it has taken in everything that was sent."""
        self._closed.set()
        stream = self._stream
        if stream is not None:
            stream.outbox.put(None)
            stream.ended.wait(patience_s)
        self._channel.close()
        self._thread.join(patience_s)
        return stream is not None and stream.delivered

    def _keep_streaming(self) -> None:
        while not self._closed.is_set():
            stream = Stream()
            try:
                for request in AnalyzerStub(self._channel).Stream(iter(stream.outbox.get, None), wait_for_ready=True):
                    stream.request = request
                    if request.farewell or (self._stream is None and not request.says_farewell):
                        stream.farewell.set()
                    if self._stream is None:
                        _log.info("Streaming to the analyzer at %s.", self.address)
                        self._stream, self._warned = stream, False
                        self._accepted.set()
                stream.delivered = True
            except (grpc.RpcError, ValueError) as error:  # ValueError: the channel was closed
                _log.debug("The stream ended: %s", error)
            if self._stream is not None:
                self._accepted.clear()
                self._down_since, self._stream = time.monotonic(), None
            stream.outbox.put(None)
            stream.farewell.set()
            stream.ended.set()
            self._closed.wait(RETRY_S)
