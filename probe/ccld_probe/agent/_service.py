"""The agent: read every ring, send what changed, and again."""

import os
import socket
import time
from pathlib import Path

from ._batches import Encoder
from ._gpus import Gpus
from ._rings import Rings
from ._uplink import Stream, Uplink

READ_EVERY_S = 1.0
# How long the last read may wait for the analyzer. A job's exit is held up by no more than twice this.
_FAREWELL_S = 2.0


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.environ.get("NODE_NAME") or socket.gethostname()


class Agent:
    def __init__(self, directory: Path, analyzer: str, host: str, run: str | None = None) -> None:
        self._host = host
        self._rings = Rings(directory, run)
        self._gpus = Gpus()
        self._uplink = Uplink(analyzer)
        self._stream: Stream | None = None
        self._encoder = Encoder(host)

    def report(self, patience_s: float = 0) -> None:
        """Rings are read even while the analyzer is away, so that a wait is timed from its beginning."""
        stream = self._uplink.stream(patience_s)
        ranks = self._rings.read(time.monotonic())
        if stream is not self._stream:
            self._stream, self._encoder = stream, Encoder(self._host)
        # Nothing queues behind a slow analyzer: the next batch has all that this one would have had.
        if stream is not None and (patience_s or stream.outbox.empty()):
            stream.send(self._encoder.batches(ranks, self._gpus.by_pid))

    def check_uplink(self) -> None:
        """Warns of an outage, for an agent that is standing by."""
        self._uplink.stream()

    def finish(self, *, remove_dead: bool = False) -> bool:
        """Reads once more, and returns whether the analyzer has it all."""
        self.report(_FAREWELL_S)
        delivered = self._uplink.close(_FAREWELL_S)
        if not delivered:
            self._uplink.warn_of_outage()
        self._gpus.close()
        self._rings.close(remove_dead=remove_dead)
        return delivered
