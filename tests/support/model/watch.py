"""An analyzer that hears from a cluster's agents once a second, by a made-up clock."""

from ccld.simulation.timing.layout import RANKS_PER_HOST
from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.ingest.inbox import Inbox
from ccld_analyzer.monitor.ledger import Ledger

from .agents import Agent

_UNIX_OFFSET_S = 1.8e9


class Watch:
    def __init__(self, rng, cluster):
        self.now, self._rng, self._cluster = 1000.0, rng, cluster
        hosts = range(0, len(cluster.ranks), RANKS_PER_HOST)
        self._agents = [Agent(cluster.ranks[first : first + RANKS_PER_HOST], self.now - 1) for first in hosts]
        rng.shuffle(self._agents)
        self._attempts, self._ledger = Attempts(), None
        self._inbox = Inbox(self._attempts)

    def second(self, instructions=0):
        """Hosts report in turn while the job moves on. Yields the diagnoses part way through, and at the end."""
        reviews = {self._rng.choice(self._agents), self._agents[-1]}
        for agent in self._agents:
            self._cluster.run(instructions / len(self._agents))
            self.now += 1 / len(self._agents)
            self._inbox.take(agent.batch(self.now), self.now)
            if agent in reviews:
                yield self._review()

    def _review(self):
        self._inbox.settle(self.now)
        (attempt,) = self._attempts
        self._ledger = self._ledger or Ledger(attempt.job, attempt.launch)
        self._ledger.review(self.now, self.now + _UNIX_OFFSET_S, ended=False)
        return self._ledger.diagnoses
