"""Analyzers over a real database, in the test's own process and on a clock that the test moves."""

import contextlib
import json
import logging
import time
import types

import pytest

from ccld_analyzer.service import analyzer
from ccld_analyzer.service.analyzer import Analyzer
from ccld_analyzer.store import claims, store, write_queue
from ccld_analyzer.store.records import Records
from ccld_analyzer.store.store import Store
from ccld_analyzer.store.write_queue import Saver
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
    """Stands for the webhook's queue. Its receiver takes each event at once, unless it is `down`."""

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


class Running:
    """One analyzer, from its start."""

    def __init__(self, url, clock, keep_days=30, receiver="hook"):
        self.clock, self.store = clock, Store(url)
        self.analyzer = Analyzer(listening_since=clock.now, may_show_unsaved=lambda: False)
        self.hook = Hook(receiver) if receiver else None
        self.saver = Saver(self.analyzer, self.store, keep_days, self.hook)
        self.records = Records(self.store, self.saver)
        self.saver.flush(TIMEOUT_S)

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
                self.saver.flush(TIMEOUT_S)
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
        raise store.Outage("it is locked")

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
def starting(monkeypatch):
    """Gives a function that starts one. All share a clock."""
    clock = types.SimpleNamespace(now=10_000.0, monotonic=lambda: clock.now, time=time.time)
    for module in (analyzer, write_queue, claims):
        monkeypatch.setattr(module, "time", clock)
    with contextlib.ExitStack() as stores:

        def start(url, **options):
            running = Running(url, clock, **options)
            stores.callback(running.store.close)
            return running

        yield start
