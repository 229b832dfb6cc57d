"""An analyzer that hears from the agents of `ccld simulate`, in one process and by a made-up clock."""

from ccld.simulation.telemetry.agents import Agents
from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.ingest.inbox import Inbox
from ccld_analyzer.monitor.ledger import Ledger
from ccld_analyzer.service.downlinks import Downlinks
from ccld_proto.v1 import telemetry_pb2 as wire

_CLOCK_OFFSET_S, _UNIX_OFFSET_S = 1000.0, 1.8e9
_TICK_S = 0.5


class Streaming:
    def __init__(self, cluster):
        self.cluster, self.agents, self.now = cluster, Agents(cluster), 0.0
        self.restart()

    @property
    def clock(self):
        """The analyzer's."""
        return self.now + _CLOCK_OFFSET_S

    def restart(self):
        """With an analyzer that knows nothing."""
        self.attempt, self._attempts, self.ledger, self._downlinks = None, Attempts(), None, Downlinks()
        self._links = [self._downlinks.open() for _ in self.agents.hosts]
        self._inbox = Inbox(self._attempts)
        for host in self.agents.hosts:
            self.agents.disconnect(host)
            self.agents.receive(host, wire.Request())

    def run(self, seconds):
        """Yields all diagnoses so far, open and resolved, after each review. A job that has ended gets one more."""
        for _ in range(round(seconds / _TICK_S)):
            self.now += _TICK_S
            for host, batches in self.agents.batches(self.now):
                for batch in batches:
                    self._inbox.take(batch, self.clock)
                    self._downlinks.note_batch(self._links[host], batch)
            if self.now % 1 == 0 and list(self._attempts):
                yield self._review()
                if self.attempt.over and not self.ledger.requests.calls:
                    return

    def _review(self):
        self._inbox.settle(self.clock)
        (self.attempt,) = self._attempts
        self.ledger = self.ledger or Ledger(self.attempt.job, self.attempt.launch)
        self.ledger.review(self.clock, self.now + _UNIX_OFFSET_S, ended=self.attempt.over)
        self._downlinks.ask([(self.attempt, self.ledger.requests)])
        for host, link in enumerate(self._links):
            if link.changed.is_set():
                link.changed.clear()
                self.agents.receive(host, link.request)
        return self.ledger.diagnoses
