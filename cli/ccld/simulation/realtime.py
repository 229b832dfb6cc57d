"""Runs the simulated cluster in real time, and sends its telemetry to an analyzer."""

import asyncio
import gc
import logging
import math
import random
import resource
import signal
import sys
import time
from datetime import UTC, datetime

from rich.text import Text

from ccld_analyzer.schema.verdicts import Verdict
from ccld_probe.agent.uplink.credentials import Credentials

from ..errors import BadInput
from ..output.messages import counted, plain
from ..output.terminal import show
from .cluster.faults import CAUSES, Injection
from .cluster.state import Cluster
from .streams import Streams, check_analyzer
from .telemetry.agents import Agents
from .timing.layout import RANKS_PER_HOST

_log = logging.getLogger("ccld.simulate")

_SPARE_DESCRIPTORS = 64
# How often all agents that are due report together.
_TICK_S = 0.05
# Simulated time advances by at most this much in a tick. If this process is starved of CPU, the rest is dropped.
_MAX_TICK_S = 1.0
_WARN_AT_LOST_S = 1.0
# The job starts after this long even if the analyzer has not accepted every stream.
_CONNECTING_S = 30.0
# How long to try to report the job's end, when the analyzer is connected and when it is not.
_ENDING_S, _ENDING_DISCONNECTED_S = 20.0, 3.0


def simulate(
    analyzer: str,
    credentials: Credentials,
    ranks: int,
    fault: Injection | None,
    seconds: float | None,
    seed: int,
    job: str | None,
) -> None:
    if fault and seconds is not None and fault.after_s >= seconds:
        raise BadInput(
            f"the job would end after {seconds:g} s, before its fault at {fault.after_s:g} s. "
            "Give a longer --seconds or a shorter --after."
        )
    _allow_descriptors(math.ceil(ranks / RANKS_PER_HOST) + _SPARE_DESCRIPTORS)

    async def run() -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        await check_analyzer(analyzer, credentials)
        agents = Agents(Cluster(ranks, seed, fault), job)
        _describe(agents)
        await _Run(agents, Streams(analyzer, credentials, agents), stopping).until(seconds or math.inf)

    asyncio.run(run())


def choose_fault(ranks: int, fault: str | None, culprit: int | None, after_s: float, seed: int) -> Injection | None:
    """Validate the --fault and --culprit flags, and return the fault to inject. The seed picks a missing culprit."""
    if fault is None:
        if culprit is not None:
            raise BadInput("a healthy job has no culprit. Add --fault, or leave out --culprit.")
        return None
    kind, slash, cause = fault.partition("/")
    if kind not in CAUSES:
        raise BadInput(f"{kind!r} is not a class of fault. Give --fault one of {', '.join(CAUSES)}.")
    if slash and cause not in CAUSES[kind]:
        raise BadInput(f"{kind} has no simulated cause {cause!r}. Choose one of {', '.join(CAUSES[kind])}.")
    if culprit is not None and culprit >= ranks:
        raise BadInput(f"the job has no rank {culprit}. Give --culprit a number from 0 to {ranks - 1}.")
    verdict = Verdict(f"{kind}/{cause or CAUSES[kind][0]}")
    if verdict in (Verdict.DEAD_LINK, Verdict.SILENT_HOST) and ranks <= RANKS_PER_HOST:
        raise BadInput(f"{fault} needs a second host. Give --ranks a number above {RANKS_PER_HOST}.")
    culprit = random.Random(seed).randrange(ranks) if culprit is None else culprit
    return Injection(verdict, culprit, after_s)


def _allow_descriptors(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < needed:
        raise BadInput(f"this many ranks need {needed} open files, but the limit is {hard}. Raise `ulimit -Hn`.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))


def _say(line: str) -> None:
    show(Text(line), sys.stdout)


def _describe(agents: Agents) -> None:
    layout, injection, hosts = agents.cluster.layout, agents.cluster.injection, len(agents.hosts)
    _say(
        f"Job {plain(agents.job)}: {layout.size} ranks on {counted(hosts, 'host')}, "
        f"tensor {layout.tensor} x data {layout.data} x pipeline {layout.stages}."
    )
    _say(f"Fault: {_fault(agents.cluster)}, after {injection.after_s:g} s." if injection else "Fault: none.")


def _fault(cluster: Cluster) -> str:
    assert cluster.injection is not None
    ranks = cluster.injection.ranks(cluster.layout)
    return f"{cluster.injection.verdict} on " + (f"ranks {ranks[0]}-{ranks[-1]}" if ranks[1:] else f"rank {ranks[0]}")


class _Run:
    """Drives the simulated clock, which starts when the analyzer has accepted every stream."""

    def __init__(self, agents: Agents, streams: Streams, stopping: asyncio.Event) -> None:
        self._agents, self._streams, self._stopping = agents, streams, stopping
        self._now = self._lost_s = self._began = 0.0
        self._warn_at_s, self._fault_began, self._disconnected = _WARN_AT_LOST_S, False, False

    async def until(self, seconds: float) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._streams.keep(host)) for host in self._agents.hosts]
                until = time.monotonic() + _CONNECTING_S
                while self._streams.accepted < len(tasks) and time.monotonic() < until and not self._stopping.is_set():
                    await asyncio.sleep(_TICK_S)
                if not self._stopping.is_set():
                    await self._train(seconds)
                    await self._end(tasks)
                for task in tasks:
                    task.cancel()
        except* BadInput as refusals:
            raise refusals.exceptions[0] from None

    async def _train(self, seconds: float) -> None:
        gc.freeze()  # otherwise each full collection would walk every rank and stream
        self._began = time.monotonic()
        while not self._stopping.is_set() and time.monotonic() - self._began < seconds:
            await self._tick()
            if not (self._streams.accepted or self._disconnected):
                _log.warning("lost the connection to the analyzer. The job continues, and its agents keep retrying.")
            self._disconnected = not self._streams.accepted

    async def _end(self, tasks: list[asyncio.Task[None]]) -> None:
        """End the job, and wait until every host has reported that. A second signal stops the wait."""
        self._stopping.clear()
        self._agents.cluster.end(self._now)
        ended = time.monotonic()
        while not all(task.done() for task in tasks):
            timeout_s = _ENDING_S if self._streams.accepted else _ENDING_DISCONNECTED_S
            if self._stopping.is_set() or time.monotonic() - ended > timeout_s:
                _log.warning("not every host could report the job's end to the analyzer.")
                return
            await self._tick()
        agents = self._agents
        _say(
            f"The job ended after {agents.cluster.ends_s:.1f} s. Its agents made {agents.reports} reports, "
            f"and skipped {agents.skipped_reports} because the previous one was still unsent."
        )

    async def _tick(self) -> None:
        spent_s = time.monotonic() - self._began - self._lost_s - self._now
        # Sleep even when behind, because the streams need time to send the last tick's batches.
        await asyncio.sleep(max(_TICK_S - spent_s, min(spent_s, _MAX_TICK_S) / 2))
        elapsed_s, unix_s, cluster = time.monotonic() - self._began, time.time(), self._agents.cluster
        self._now = min(elapsed_s - self._lost_s, self._now + _MAX_TICK_S)
        self._lost_s = elapsed_s - self._now
        if self._lost_s >= self._warn_at_s:
            self._warn_at_s = 4 * self._lost_s
            _log.warning("cannot keep up with real time, and has lost %.1f s. Simulate fewer ranks.", self._lost_s)
        for host, batches in self._agents.batches(self._now, self._streams.backed_up):
            self._streams.send(host, batches)
        if not self._fault_began and cluster.onset_s <= min(self._now, cluster.ends_s):
            self._fault_began, onset = True, datetime.fromtimestamp(unix_s - (self._now - cluster.onset_s), UTC)
            _say(f"Onset at {onset.isoformat(timespec='milliseconds')}: {_fault(cluster)}.")
