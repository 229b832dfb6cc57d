"""What the agent knows of one rank, from one read of its ring to the next."""

import os
import re
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ccld_proto.v1 import telemetry_pb2 as wire

from . import _proc, _sampling
from . import _ring_format as layout
from ._calls import Calls
from ._durations import Predecessors, timed
from ._exits import Exit, Exits
from ._identity import identify
from ._link_flows import LinkFlows
from ._pace import Pace
from ._ring import Ring
from ._ring_format import Rows

# Rows kept while the analyzer is out of reach. They are running totals, so the newest are enough.
_BUFFERED_ROWS = 256
# Time between two reads counts as a wait only up to this: the agent may have been suspended together with the job.
_LONGEST_GAP_S = 2.0
# Long enough that a job in full flow sends no standstills.
_REST_AFTER_S = 0.45
_TAIL_RECORDS = 2048
_PENDING_SENT = 128
_CALLS_SENT_PER_COMMUNICATOR = 16


class Rank:
    def __init__(self, ring: Ring, now: float, exits: Exits | None = None) -> None:
        self.ring, self._exits = ring, exits
        self.exit: Exit | None = None
        self.calls = Calls()
        self.header = ring.first_header
        self.found_at = now
        self.process = 0
        self.identity: wire.Identity | None = None
        self.pid = 0
        self.liveness = wire.LIVENESS_UNSPECIFIED
        self.progress = -1
        self.read_at = self.moved_at = self.liveness_at = now
        self.communicators: Rows = np.empty(0, layout.COMMUNICATOR)
        self.peers: Rows = np.empty(0, layout.PEER)
        self.timings: deque[tuple[int, ...]] = deque(maxlen=_BUFFERED_ROWS)
        self.marks: deque[tuple[int, ...]] = deque(maxlen=_BUFFERED_ROWS)
        self.pace = Pace()
        self.run_queue_ns: int | None = None
        self.pinned_cores = 0
        # Each reading is a new object, by which a stream knows whether it has sent it.
        self.link_flows: Sequence[wire.Flow] = ()
        self.tcp_flows: Sequence[wire.Flow] = ()
        self._links = LinkFlows(time.monotonic_ns() - self.age_ns())
        self._predecessors = Predecessors()
        self._paced_dropped = 0
        self._generation = -1
        self._tail: Rows = np.empty(0, layout.RECORD)
        self._unfinished: Rows = np.empty(0, layout.OPERATION)

    @property
    def dead(self) -> bool:
        return self.liveness == wire.LIVENESS_DEAD

    @property
    def at_rest(self) -> bool:
        """Nothing has changed for a while, so the tables agree with each other."""
        return self.dead or self.read_at - self.moved_at >= _REST_AFTER_S

    def glance(self, now: float) -> bool:
        """Whether it should be read at once."""
        if self.liveness == wire.LIVENESS_UNSPECIFIED or self.dead:
            return not self.dead
        self._note_progress(self.ring.header(), now)
        return self.ring.writer() is None

    def read(self, now: float) -> None:
        if self.dead:
            self.read_at = now
            return
        first_read = self.liveness == wire.LIVENESS_UNSPECIFIED
        self._read_liveness(now)  # first, so that what is read after a death is final
        self.header = self.ring.header()
        self._read_identity()
        self._note_progress(self.header, now)
        self.communicators = self.ring.communicators(self.header)
        self.peers = self.ring.peers()
        records = self.ring.new_records(self.header, last_time=self.dead)
        if len(records):
            finished = timed(records)
            self.timings.extend(_sampling.timings(finished, self._predecessors))
            self.pace.add(finished, self.communicators, after_loss=self.ring.dropped != self._paced_dropped)
            self._paced_dropped = self.ring.dropped
            self.marks.extend(_sampling.marks(self.calls.add(records), self.communicators))
            surplus = len(self._tail) + len(records) - _TAIL_RECORDS
            self._tail = layout.joined(self._tail[max(surplus, 0) :], records[-_TAIL_RECORDS:])
        if self.communicators["clock"].any():
            self.link_flows = self._links.read(self.ring.links(), self.communicators, time.monotonic_ns())
        if self.at_rest:
            self._unfinished = self.ring.unfinished()
            self._note_progress(self.ring.header(), now)  # it may have set off again during these reads
        if first_read and self.dead:
            # It may be left from an earlier attempt, so its death is dated by the last thing that it did.
            idle_ns = time.monotonic_ns() - int(self._tail["submitted_ns"].max(initial=0))
            self.moved_at = self.liveness_at = now - max(min(idle_ns, self.age_ns()), 0) / 1e9

    def age_ns(self) -> int:
        return max(time.clock_gettime_ns(time.CLOCK_BOOTTIME) - int(self.header["opened_ns"]), 0)

    def pending(self) -> list[wire.Operation]:
        """Operations that failed with no success after them, then unfinished ones; each oldest first."""
        finished = self._tail.compress(self._tail["kind"] == layout.RECORD_FINISH)
        finished = finished.compress(finished["flags"] & layout.UNOBSERVABLE == 0)  # as when clean-up drops a Work
        succeeded = np.flatnonzero(finished["flags"] & layout.FAILED == 0)
        failed = finished[succeeded[-1] + 1 :] if len(succeeded) else finished
        pending = [_operation(record, started=bool(record["start_ns"])) for record in failed[:_PENDING_SENT]]
        running = self._unfinished["state"] & np.uint64(0xFF) == layout.PHASE_STARTED
        for started in (True, False):
            for slot in self._unfinished[running == started][:_PENDING_SENT]:
                pending.append(_operation(slot, started=started))
                if slot["occupying"]:
                    pending[-1].flags &= ~layout.DEFERRED
                if slot["channels_started"]:  # or, in an operation of the hook's, `awaited`
                    pending[-1].flags &= ~layout.ASYNC
        return pending

    def unconfirmed(self) -> bool:
        finished = self._tail.compress(self._tail["kind"] == layout.RECORD_FINISH)
        latest = finished[finished["submitted_ns"] == finished["submitted_ns"].max(initial=0)]
        return bool((latest["flags"] & (layout.UNOBSERVABLE | layout.UNTRUSTED)).any())

    def last_calls(self, communicator: int, calls: int, settled: int | None = None) -> list[wire.Operation]:
        """With `settled`, also the calls around that one: a host may be far ahead of where its GPU is stuck."""
        first = calls - _CALLS_SENT_PER_COMMUNICATOR
        half = _CALLS_SENT_PER_COMMUNICATOR // 2
        earlier = (
            [] if settled is None else self.calls.between(communicator, settled - half, min(settled + half, first))
        )
        return earlier + self.calls.between(communicator, first, calls)

    def joining_with(self) -> list[wire.RankRange]:
        terms = re.findall(r"(\d{1,7}):(\d{1,7}):(\d{1,7})", layout.text(self.header["joining_with"]), re.ASCII)
        return [
            wire.RankRange(first=int(first), stride=int(stride), count=int(count)) for first, stride, count in terms
        ]

    def _note_progress(self, header: Any, now: float) -> None:
        gap_s, self.read_at = now - self.read_at, now
        self.moved_at = min(self.moved_at + max(gap_s - _LONGEST_GAP_S, 0), now)
        progress = sum(int(header[counter]) for counter in ("records", "tickets", "transitions")) % 2**64
        if progress != self.progress:
            self.progress, self.moved_at = progress, now

    def _read_liveness(self, now: float) -> None:
        writer, since = self.ring.writer(), now
        self.run_queue_ns = _proc.run_queue_ns(writer) if writer else None
        self.pinned_cores = _proc.pinned_cores(writer) if writer else 0
        if writer is None:
            liveness = wire.LIVENESS_DEAD
            if not self.pid and self.header["pid_namespace"] == os.stat("/proc/self/ns/pid").st_ino:
                self.pid = int(self.header["pid"]) % 2**32  # the ring's own word, so a label and never a target
            if self._exits and self.exit:
                self._exits.settle(self.exit)
                since = min(self.exit.at or now, now)
        else:
            self.pid = writer
            if self._exits and writer and not self.exit:
                self.exit = self._exits.watch(writer)
            stat = _proc.read_stat(writer) if writer else None
            liveness = wire.LIVENESS_STOPPED if stat and stat.stopped else wire.LIVENESS_ALIVE
        if liveness != self.liveness:
            if self.liveness == wire.LIVENESS_STOPPED and liveness == wire.LIVENESS_ALIVE:
                self.moved_at = now  # a job that was suspended has not been waiting
            self.liveness, self.liveness_at = liveness, since

    def _read_identity(self) -> None:
        generation = int(self.header["identity_generation"])
        if generation == self._generation or generation % 2 or self.ring.header()["identity_generation"] != generation:
            return
        self._generation = generation
        self.process, self.identity = identify(self.header, self.ring.owner) or (0, None)


def _operation(row: Rows, **overrides: int) -> wire.Operation:
    fields = ("communicator", "function", "dtype", "flags", "peer", "bytes", "call", "sequence")
    operation = wire.Operation()
    for name, value in ({name: int(row[name]) for name in fields} | overrides).items():
        setattr(operation, name, value)
    return operation
