"""The agent's main loop: read every ring, then send what has changed and what the analyzer has requested."""

import os
import socket
import threading
import time
from pathlib import Path

from ccld_proto.v1 import telemetry_pb2 as wire

from ..collectors.registry import Collectors
from ..exits import Exits
from ..inspection.responder import Responder
from ..ranks.launches import Launches
from ..ranks.rank import Rank
from ..ranks.rings import Rings
from ..tally import Tally
from ..uplink.credentials import NO_CREDENTIALS, Credentials
from ..uplink.encoder import Encoder
from ..uplink.stream import Stream, Uplink

READ_EVERY_S = 1.0
# Between reads the agent checks ring headers, to time when a rank goes quiet and to report a death at once.
CHECK_EVERY_S = 0.25
# How long each step of the shutdown may wait for the analyzer.
_SHUTDOWN_TIMEOUT_S = 2.0


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.environ.get("NODE_NAME") or socket.gethostname()


class Agent:
    def __init__(
        self,
        directory: Path,
        analyzer: str,
        host: str,
        run: str | None = None,
        credentials: Credentials = NO_CREDENTIALS,
    ) -> None:
        self._host = host
        self._exits = Exits()
        self.tally = Tally()
        self._rings = Rings(directory, run, self._exits, self.tally)
        self._launches = Launches(own_agent=run is not None)
        self._collectors: Collectors | None = None  # a standby agent does not touch the drivers
        self._uplink = Uplink(analyzer, credentials)
        self._stream: Stream | None = None
        self._encoder, self._responder = Encoder(host), Responder(directory, run)
        self._request = wire.Request()

    def report(self, timeout_s: float = 0, *, leaving: bool = False) -> None:
        """Read the rings and send one report. Read even with no analyzer, so that a wait is timed from its start."""
        if self._collectors is None and not timeout_s:
            self._collectors = Collectors()
            self._responder.nvml = self._collectors.nvml
        stream = self._uplink.stream(timeout_s)
        if stream is None:
            self._rings.disconnected_at = time.monotonic()
        ranks = self._rings.read(time.monotonic())
        self._launches.complete(ranks, time.monotonic())
        if self._collectors:
            live = [rank for rank in ranks if rank.pid and not rank.dead]
            self._collectors.watch((rank.pid for rank in live), (rank.pid for rank in live if rank.is_busy))
            self.tally.collectors = {"rings": self._rings.listed, **self._collectors.health()}
        self.tally.connected = stream is not None
        if stream is not self._stream:
            if self._stream is not None:  # its last request may not have been acted on yet
                self._responder.watch(self._stream.request, ranks)
            self._responder.change_stream(connected=stream is not None)
            self._stream = stream
            if stream is not None:
                self.tally.streams += 1
                self._encoder = Encoder(self._host, earlier=self._encoder)
        if stream is None:
            self._responder.watch(wire.Request(), ranks)
            return
        self._request = stream.request
        self._rings.remove_clean(stream.confirmed_dead(), time.monotonic())
        # Never queue behind a slow analyzer: the next report will include everything that this one would have.
        if timeout_s or stream.outbox.empty():
            if self._request.repeat:
                self._encoder = Encoder(self._host, earlier=self._encoder)
            batches = self._encode(ranks)
            self._responder.add(batches, self._request, ranks)
            batches[-1].leaving = leaving
            stream.ask_for_receipt(batches[-1], self._encoder.reported_dead)
            stream.send(batches)
            self.tally.batches += len(batches)
        else:
            self.tally.skipped_reports += 1

    def _encode(self, ranks: list[Rank]) -> list[wire.Batch]:
        if (collectors := self._collectors) is None:
            return self._encoder.batches(ranks, {}, shedding=self._request.shedding)
        for rank in ranks:
            rank.tcp_flows = collectors.tcp_flows(rank.pid)
        gpus = collectors.nvml.gpus_by_pid()
        batches = self._encoder.batches(ranks, gpus, collectors.tables(), shedding=self._request.shedding)
        self._encoder.add_hardware(batches, collectors.hardware(), time.monotonic())
        return batches

    def wait(self, stopping: threading.Event) -> None:
        """Wait until the next report is due, or until a rank, the stream or the analyzer's request changes."""
        for _ in range(round(READ_EVERY_S / CHECK_EVERY_S) - 1):
            if stopping.wait(CHECK_EVERY_S) or self._rings.needs_read(time.monotonic()):
                return
            if self._uplink.stream() is not self._stream:
                return
            if self._stream is not None and self._stream.request is not self._request:
                return
        stopping.wait(CHECK_EVERY_S)

    def check_uplink(self) -> None:
        """Log a warning if the analyzer is unreachable. A standby agent calls this in place of `report`."""
        self._uplink.stream()

    def finish(self, *, remove_dead: bool = False) -> bool:
        """Send a last report and return whether it arrived. If it did, `remove_dead` deletes dead ranks' rings."""
        self.report(_SHUTDOWN_TIMEOUT_S, leaving=True)
        # A job's last second may hold a mismatch, whose calls only this agent has.
        if self._stream is not None and self._stream.farewell.wait(_SHUTDOWN_TIMEOUT_S) and self._stream.request.calls:
            self.report(_SHUTDOWN_TIMEOUT_S)
        delivered = self._uplink.close(_SHUTDOWN_TIMEOUT_S)
        if not delivered:
            self._uplink.warn_of_outage()
        for part in (self._responder, self._collectors, self._exits):
            if part is not None:
                part.close()
        if remove_dead:  # no other agent reads this directory
            self._rings.warn_if_shut_out()
        self._rings.close(remove_dead=remove_dead and delivered)
        return delivered
