"""The agent: read every ring, send what changed and what was asked for, and again."""

import os
import socket
import threading
import time
from pathlib import Path

from ccld_proto.v1 import telemetry_pb2 as wire

from ._answers import Answers
from ._batches import Encoder
from ._credentials import NO_CREDENTIALS, Credentials
from ._receipts import Receipts
from ._tcp_flows import TcpFlows
from ._uplink import Stream, Uplink
from .collectors._hardware import Hardware
from .exits import Exits
from .ranks.rings import Rings
from .tally import Tally

READ_EVERY_S = 1.0
# Between reads it only glances at the rings, to know since when a rank rests, and to report a death at once.
GLANCE_EVERY_S = 0.25
# How long each step of the last read may wait for the analyzer.
_FAREWELL_S = 2.0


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
        self._hardware: Hardware | None = None  # an agent that only stands by leaves the drivers alone
        self._tcp_flows = TcpFlows()
        self._uplink = Uplink(analyzer, credentials)
        self._stream: Stream | None = None
        self._encoder, self._answers = Encoder(host), Answers(directory)
        self._request = wire.Request()
        self._receipts = Receipts()

    def report(self, patience_s: float = 0, *, leaving: bool = False) -> None:
        """Rings are read even while the analyzer is away, so that a wait is timed from its beginning."""
        if self._hardware is None and not patience_s:
            self._hardware = Hardware()
        stream = self._uplink.stream(patience_s)
        if stream is None:
            self._rings.disconnected_at = time.monotonic()
        ranks = self._rings.read(time.monotonic())
        hardware = self._hardware.working() if self._hardware else {}
        self.tally.collectors = {"rings": self._rings.listed, "tcp": self._tcp_flows.works, **hardware}
        self.tally.connected = stream is not None
        if stream is not self._stream:
            if self._stream is not None:  # its last request may not have been acted on yet
                self._answers.watch(self._stream.request, ranks)
            self._answers.change_stream(self._hardware, connected=stream is not None)
            self._stream, self._receipts = stream, Receipts()
            if stream is not None:
                self.tally.streams += 1
                self._encoder = Encoder(self._host, earlier=self._encoder)
        if stream is None:
            self._answers.watch(wire.Request(), ranks)
            return
        self._request = stream.request
        self._rings.remove_clean(self._receipts.confirmed(self._request), time.monotonic())
        self._tcp_flows.update(ranks)
        # Nothing queues behind a slow analyzer: the next batch has all that this one would have had.
        if patience_s or stream.outbox.empty():
            gpus = self._hardware.gpus_by_pid if self._hardware else {}
            batches = self._encoder.batches(ranks, gpus, shedding=self._request.shedding)
            if self._hardware:
                self._encoder.add_hardware(batches, self._hardware.snapshot(), time.monotonic())
            self._answers.add(batches, self._request, ranks)
            batches[-1].leaving = leaving
            self._receipts.ask(batches[-1], self._encoder.reported_dead)
            stream.send(batches)
            self.tally.batches += len(batches)
        else:
            self.tally.skipped_reports += 1

    def rest(self, stopping: threading.Event) -> None:
        """Until the next report is due, or there is news."""
        for _ in range(round(READ_EVERY_S / GLANCE_EVERY_S) - 1):
            if stopping.wait(GLANCE_EVERY_S) or self._rings.glance(time.monotonic()):
                return
            if self._uplink.stream() is not self._stream:
                return
            if self._stream is not None and self._stream.request is not self._request:
                return
        stopping.wait(GLANCE_EVERY_S)

    def check_uplink(self) -> None:
        """Warns of an outage, for an agent that is standing by."""
        self._uplink.stream()

    def finish(self, *, remove_dead: bool = False) -> bool:
        """Reads once more, and returns whether the analyzer has it all. Only then does `remove_dead` apply."""
        self.report(_FAREWELL_S, leaving=True)
        # A job's last second may hold a mismatch, whose calls only this agent has.
        if self._stream is not None and self._stream.farewell.wait(_FAREWELL_S) and self._stream.request.calls:
            self.report(_FAREWELL_S)
        delivered = self._uplink.close(_FAREWELL_S)
        if not delivered:
            self._uplink.warn_of_outage()
        for part in (self._answers, self._tcp_flows, self._hardware, self._exits):
            if part is not None:
                part.close()
        if remove_dead:  # no other agent reads this directory
            self._rings.warn_if_shut_out()
        self._rings.close(remove_dead=remove_dead and delivered)
        return delivered
