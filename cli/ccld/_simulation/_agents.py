"""The agents of a simulated cluster, with no network and no clock of their own."""

import math
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np

from ccld_analyzer.schema.verdicts import Verdict
from ccld_probe.agent._batches import HARDWARE_EVERY_S, Encoder
from ccld_probe.agent._service import GLANCE_EVERY_S, READ_EVERY_S
from ccld_probe.agent.ring.layout import joined
from ccld_proto.tables import Rows
from ccld_proto.v1 import telemetry_pb2 as wire

from ._answers import Answers
from ._cluster import Cluster
from ._hardware import failed_hardware, sound_hardware
from ._identities import Launch
from ._layout import RANKS_PER_HOST, Array
from ._readings import Reading, Readings

# With no stream to send them on, the samples of so many reads fill an agent's buffer.
_READS_BUFFERED = 12
# The tables of many more would not fit in the processor's cache.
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
    introduced: bool = False  # it can only fall silent once it has spoken
    unsent: deque[tuple[Rows, Rows]] = field(default_factory=lambda: deque(maxlen=_READS_BUFFERED))


class Agents:
    """Hosts are numbered from 0. Give `hear` each request, and call `batches` several times a second."""

    def __init__(self, cluster: Cluster, job: str | None = None) -> None:
        launch, rng = Launch(cluster.groups, job), np.random.default_rng([cluster.scenario.seed, 4])
        self.cluster, self.job, self._readings = cluster, launch.job, Readings(cluster, launch)
        spans = [cluster.layout.host_of(first) for first in range(0, cluster.layout.size, RANKS_PER_HOST)]
        self.hosts = range(len(spans))
        self._hosts = [
            _Host(launch.host(n), ranks, sound_hardware(launch, ranks, rng)) for n, ranks in enumerate(spans)
        ]
        self._details = [[launch.details(rank, len(ranks)) for rank in ranks] for ranks in spans]
        self._due_s, self._now = rng.uniform(0, READ_EVERY_S, len(spans)), 0.0
        self.reports = self.put_off = 0

    def hear(self, number: int, request: wire.Request) -> None:
        """The first request since `hang_up` begins a stream."""
        host = self._hosts[number]
        if host.stream is None:
            host.stream = _Stream(Encoder(host.name), Answers(self.cluster, host.ranks), request)
        else:
            host.stream.request = request
            self._wake(number)

    def hang_up(self, number: int) -> None:
        self._hosts[number].stream = None

    def has_finished(self, number: int) -> bool:
        """Its stream has been told that all of its ranks are dead."""
        host = self._hosts[number]
        return host.stream is not None and (
            host.stream.withdrawn or len(host.stream.encoder.reported_dead) == len(host.ranks)
        )

    def batches(self, now: float, backed_up: Container[int] = ()) -> Iterator[tuple[int, list[wire.Batch]]]:
        """From each host whose read is due. One that is `backed_up` keeps its news for the next."""
        cluster = self.cluster
        cluster.advance(now)
        if (injection := cluster.struck(now, Verdict.EXITED)) and self._now < cluster.onset_s:
            self._wake(injection.culprit // RANKS_PER_HOST)
        self._now, due = now, np.flatnonzero(self._due_s <= now)
        self._due_s[due] += ((now - self._due_s[due]) // READ_EVERY_S + 1) * READ_EVERY_S
        # A silent agent is back for the job's end, or the analyzer would wait for it for an hour.
        injection = cluster.struck(now, Verdict.SILENT_HOST, *[Verdict.TELEMETRY_MISSING] * (now < cluster.ends_s))
        silent = injection.culprit // RANKS_PER_HOST if injection else None
        others_have_ended = now >= cluster.ends_s + READ_EVERY_S
        for number, reading in self._read(due, now):
            host = self._hosts[number]
            if host.stream and number == silent and others_have_ended and not host.stream.withdrawn:
                host.stream.withdrawn = True  # of a lost host's ranks, nobody learns how they ended
                lost = [wire.RankUpdate(process=one, withdrawn=True) for one in reading.node.ranks["process"].tolist()]
                yield number, [wire.Batch(host=host.name, ranks=lost)]
            elif host.stream is None or (number == silent and host.introduced) or number in backed_up:
                self.put_off += number in backed_up
                host.unsent.append((joined(reading.node.timings), joined(reading.node.marks)))
            else:
                host.introduced, self.reports = True, self.reports + 1
                yield number, self._report(host, host.stream, reading, now)

    def _read(self, due: Array, now: float) -> Iterator[tuple[int, Reading]]:
        for first in range(0, len(due), _HOSTS_AT_ONCE):
            hosts = due[first : first + _HOSTS_AT_ONCE]
            yield from zip(hosts.tolist(), self._readings.read(hosts, self._details, now), strict=True)

    def _wake(self, number: int) -> None:
        """An agent that has news reports at its next glance."""
        due_s = float(self._due_s[number])
        self._due_s[number] = min(due_s, self._now + (due_s - self._now) % GLANCE_EVERY_S)

    def _report(self, host: _Host, stream: _Stream, reading: Reading, now: float) -> list[wire.Batch]:
        node = reading.node
        if host.unsent:
            reads = zip(*host.unsent, (node.timings, node.marks), strict=True)
            node.timings, node.marks = (_by_rank(joined(*parts)) for parts in reads)
            host.unsent.clear()
        batches = stream.encoder.encode(node, shedding=stream.request.shedding)
        failed = failed_hardware(host.hardware, host.ranks, self.cluster, now)
        # The encoder would take longer to find no news in sound hardware than to encode all the rest.
        if failed or now - stream.hardware_s >= HARDWARE_EVERY_S:
            stream.hardware_s = now
            stream.encoder.add_hardware(batches, failed or host.hardware, now)
        stream.answers.add(batches[-1], stream.request, reading, now)
        return batches


def _by_rank(rows: Rows) -> Rows:
    return np.asarray(rows.take(rows["rank"].argsort(kind="stable")))
