"""Analyzers over a real database, in the test's own process and on a clock that the test moves."""

import asyncio
import contextlib
import json
import logging
import time
import types
import unittest.mock

import pytest

from ccld_analyzer.actions.dispatcher import Dispatcher
from ccld_analyzer.service.analyzer import Analyzer
from ccld_analyzer.store.errors import Outage
from ccld_analyzer.store.store import Store
from ccld_proto.tables import STANDSTILL
from ccld_proto.v1 import telemetry_pb2 as wire
from support.batches import BatchBuilder, change_rank
from support.databases import sql
from support.lab import TIMEOUT_S


def batch(job, state="running", *, ranks=range(3), first=100, size=3, operations=4, quiet_s=20):
    """The job is running or dead, or it is hung and waits for rank 1. Rank 0 is process `first`."""
    builder, hung = BatchBuilder("node"), state == "hung"
    for rank in ranks:
        builder.add_rank(
            process=first + rank,
            operations=operations,
            progress=operations,
            identity=wire.Identity(job=job, launch="launch", rank=rank, world_size=size, run=job, age_ns=10**12),
            liveness=wire.LIVENESS_DEAD if state == "dead" else wire.LIVENESS_ALIVE,
            memberships=[wire.Membership(number=1, id=7, local_rank=rank, size=size)],
            quiet_ns=quiet_s * 10**9 * hung,
            flags=STANDSTILL * hung,
        )
        builder.add_position(operations, blocked=hung and rank != 1)
    return builder.build()


class Hook:
    """Stands for the actions' dispatcher. Its receiver takes each event at once, unless it is `down`."""

    def __init__(self, receiver):
        self.receiver, self.down, self.posted, self._finished = receiver, False, [], 0

    def post(self, events, before=()):
        earlier, waiting = self.posted[: self._finished], self.posted[self._finished :]
        self.posted = earlier + sorted(waiting + events, key=lambda event: event.id in before)

    def take_finished(self):
        finished = [] if self.down else self.posted[self._finished :]
        self._finished += len(finished)
        return [event.id for event in finished]

    def bodies(self):
        return [json.loads(event.body) for event in self.posted]


class InspectedAnalyzer(Analyzer):
    """An analyzer with short ways to look at what it holds and shows."""

    @property
    def followed(self):
        return [
            types.SimpleNamespace(attempt=attempt, ledger=state.monitor.ledger, **state.snapshot._asdict())
            for attempt, state in self.writes.tracked.items()
        ]

    def summaries(self):
        return [(one.summary, one.diagnoses) for one in self.publisher.snapshots()]

    def rosters(self):
        return {key: one.roster for key, one in self.publisher._by_key.items() if one.roster}


class AnalyzerWithoutDatabase(InspectedAnalyzer):
    """An analyzer that saves nothing, and shows each review at once."""

    def __init__(self, clock=time):
        super().__init__(unittest.mock.NonCallableMock(spec=[]), Dispatcher(), 30, clock=clock)

    def review(self):
        super().review()
        self.publisher.show(unsaved_too=True)


class Running:
    """One analyzer, from its start. Its event loop runs only during `flush`."""

    def __init__(self, url, clock, keep_days=30, receiver="hook"):
        self.clock, self.store, self.hook = clock, Store(url, clock), Hook(receiver)
        self.analyzer = InspectedAnalyzer(self.store, self.hook, keep_days, clock=clock, listening_since=clock.now)
        self.records, self._runner = self.analyzer.records, asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.flush(TIMEOUT_S)

    def flush(self, limit_s):
        return self._runner.run(self.analyzer.publisher.flush(limit_s))

    def close(self):
        self._runner.close()
        self.store.close()

    @property
    def events(self):
        return [(body["event"], body["diagnosis"]["severity"]) for body in self.hook.bodies()]

    def hear(self, *batches, seconds=1, save=True):
        """Once a second."""
        for _ in range(seconds):
            self.clock.now += 1
            for one in batches:
                self.analyzer.take(one)
            self.analyzer.review()
            if save:
                self.flush(TIMEOUT_S)
        return self

    def after(self, seconds):
        self.clock.now += seconds
        return self.hear()

    def jobs(self):
        return sorted((job.job, job.attempt, job.state) for job in self.records.jobs({}, 100, None)[0])

    def diagnoses(self):
        return self.records.diagnoses({}, 100, None)[0]

    def verdicts(self):
        return sorted((one.job, one.attempt, one.cause, one.resolution) for one in self.diagnoses())

    def metrics(self):
        return [one.id for _, diagnoses in self.analyzer.summaries() for one in diagnoses if one.state == "open"]


def age(url, seconds):
    sql(url, f"UPDATE jobs SET written_at = written_at - {seconds}, kept_from_s = kept_from_s - {seconds}")


@contextlib.contextmanager
def away():
    """No analyzer can claim an attempt or save it."""

    def fail(*_):
        raise Outage("it is locked")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("claim", "save", "expire", "inherit", "take_orphans", "delete_events"):
            patch.setattr(Store, name, fail)
        yield


def killed(job, first, *others):
    """The hung job, of which one rank was killed and the launcher then ended the others."""
    told = batch(job, "hung")
    change_rank(told, 1, quiet_ns=0)  # its ring does not show for how long it had stalled
    for rank in others:
        change_rank(told, rank, liveness=wire.LIVENESS_DEAD, ending=wire.ENDING_SIGNAL)
    change_rank(told, first, liveness=wire.LIVENESS_DEAD, liveness_ns=3 * 10**9, signal=9)
    return told


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@contextlib.contextmanager
def starting():
    """Yield a function that starts an analyzer. All of them share one clock."""
    clock = types.SimpleNamespace(now=10_000.0, monotonic=lambda: clock.now, time=time.time)
    with contextlib.ExitStack() as stores:

        def start(url, **options):
            running = Running(url, clock, **options)
            stores.callback(running.close)
            return running

        yield start
