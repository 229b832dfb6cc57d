"""The simulated agents of a cluster. They produce batches, and leave the network and the clock to the caller."""

import math
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np

from ccld_analyzer.schema.verdicts import Verdict
from ccld_probe.agent.ring.layout import joined
from ccld_probe.agent.service.agent import CHECK_EVERY_S, READ_EVERY_S
from ccld_probe.agent.uplink.encoder import HARDWARE_EVERY_S, Encoder
from ccld_proto.tables import Rows
from ccld_proto.v1 import telemetry_pb2 as wire

from ..cluster.state import Cluster
from ..timing.layout import RANKS_PER_HOST, Array
from .answers import Answers
from .hardware import failed_hardware, healthy_hardware
from .identities import Launch
from .readings import Reading, Readings

# While disconnected, an agent buffers the samples of this many reads.
_READS_BUFFERED = 12
# How many hosts are read together. The tables of many more would not fit in the CPU's cache.
_HOSTS_AT_ONCE = 160


@dataclass
class _Stream:
    encoder: Encoder
    answers: Answers
    request: wire.Request
    hardware_s: float = -math.inf
    withdrawn: bool = False


@dataclass
class _Host:
    name: str
    ranks: range
    hardware: wire.Hardware
    stream: _Stream | None = None
    introduced: bool = False  # a host must report once before it can go silent
    unsent: deque[tuple[Rows, Rows]] = field(default_factory=lambda: deque(maxlen=_READS_BUFFERED))


class Agents:
    """One agent for each host, numbered from 0. Pass requests to `receive`, and poll `batches` often."""

    def __init__(self, cluster: Cluster, job: str | None = None) -> None:
        launch, rng = Launch(cluster.groups, job), np.random.default_rng([cluster.scenario.seed, 4])
        self.cluster, self.job, self._readings = cluster, launch.job, Readings(cluster, launch)
        spans = [cluster.layout.host_of(first) for first in range(0, cluster.layout.size, RANKS_PER_HOST)]
        self.hosts = range(len(spans))
        self._hosts = [
            _Host(launch.host(n), ranks, healthy_hardware(launch, ranks, rng)) for n, ranks in enumerate(spans)
        ]
        self._details = [[launch.details(rank, len(ranks)) for rank in ranks] for ranks in spans]
        self._due_s, self._now = rng.uniform(0, READ_EVERY_S, len(spans)), 0.0
        self.reports = self.skipped_reports = 0

    def receive(self, number: int, request: wire.Request) -> None:
        """Give a host's agent a request from the analyzer. The first request after `disconnect` starts a new stream."""
        host = self._hosts[number]
        if host.stream is None:
            host.stream = _Stream(Encoder(host.name), Answers(self.cluster, host.ranks), request)
        else:
            host.stream.request = request
            self._wake(number)

    def disconnect(self, number: int) -> None:
        self._hosts[number].stream = None

    def has_finished(self, number: int) -> bool:
        """Return whether a host's agent has reported the end of all its ranks on its current stream."""
        host = self._hosts[number]
        return host.stream is not None and (
            host.stream.withdrawn or len(host.stream.encoder.reported_dead) == len(host.ranks)
        )

    def batches(self, now: float, backed_up: Container[int] = ()) -> Iterator[tuple[int, list[wire.Batch]]]:
        """Yield the batches of each host that is due to report. A host in `backed_up` keeps its data for next time."""
        cluster = self.cluster
        cluster.advance(now)
        if (injection := cluster.active_fault(now, Verdict.EXITED)) and self._now < cluster.onset_s:
            self._wake(injection.culprit // RANKS_PER_HOST)
        self._now, due = now, np.flatnonzero(self._due_s <= now)
        self._due_s[due] += ((now - self._due_s[due]) // READ_EVERY_S + 1) * READ_EVERY_S
        # A silent agent returns when the job ends. Otherwise the analyzer would wait an hour for it.
        silences = [Verdict.SILENT_HOST, Verdict.TELEMETRY_MISSING] if now < cluster.ends_s else [Verdict.SILENT_HOST]
        injection = cluster.active_fault(now, *silences)
        silent = injection.culprit // RANKS_PER_HOST if injection else None
        others_have_ended = now >= cluster.ends_s + READ_EVERY_S
        for number, reading in self._read(due, now):
            host = self._hosts[number]
            if host.stream and number == silent and others_have_ended and not host.stream.withdrawn:
                host.stream.withdrawn = True  # nobody learns how a lost host's ranks ended
                lost = [wire.RankUpdate(process=one, withdrawn=True) for one in reading.node.ranks["process"].tolist()]
                yield number, [wire.Batch(host=host.name, ranks=lost)]
            elif host.stream is None or (number == silent and host.introduced) or number in backed_up:
                self.skipped_reports += number in backed_up
                host.unsent.append((joined(reading.node.timings), joined(reading.node.marks)))
            else:
                host.introduced, self.reports = True, self.reports + 1
                yield number, self._report(host, host.stream, reading, now)

    def _read(self, due: Array, now: float) -> Iterator[tuple[int, Reading]]:
        for first in range(0, len(due), _HOSTS_AT_ONCE):
            hosts = due[first : first + _HOSTS_AT_ONCE]
            yield from zip(hosts.tolist(), self._readings.read(hosts, self._details, now), strict=True)

    def _wake(self, number: int) -> None:
        """Make a host's agent report at its next quick poll, as a real agent does when something has changed."""
        due_s = float(self._due_s[number])
        self._due_s[number] = min(due_s, self._now + (due_s - self._now) % CHECK_EVERY_S)

    def _report(self, host: _Host, stream: _Stream, reading: Reading, now: float) -> list[wire.Batch]:
        node = reading.node
        if host.unsent:
            reads = zip(*host.unsent, (node.timings, node.marks), strict=True)
            node.timings, node.marks = (_by_rank(joined(*parts)) for parts in reads)
            host.unsent.clear()
        batches = stream.encoder.encode(node, shedding=stream.request.shedding)
        failed = failed_hardware(host.hardware, host.ranks, self.cluster, now)
        # Skip healthy hardware most of the time. Comparing it would take longer than encoding everything else.
        if failed or now - stream.hardware_s >= HARDWARE_EVERY_S:
            stream.hardware_s = now
            stream.encoder.add_hardware(batches, failed or host.hardware, now)
        stream.answers.add(batches[-1], stream.request, reading, now)
        return batches


def _by_rank(rows: Rows) -> Rows:
    return np.asarray(rows.take(rows["rank"].argsort(kind="stable")))
