"""The agent's state for one rank, updated at each read of the rank's ring."""

import os
import re
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ccld_proto import codes, tables
from ccld_proto.rows import messages
from ccld_proto.v1 import telemetry_pb2 as wire

from .. import proc
from ..exits import Exit, Exits
from ..freezer import is_frozen
from ..ring import layout
from ..ring.layout import Rows
from ..ring.reader import LARGEST_COMMUNICATOR, Ring
from . import sampling
from .background_failures import BackgroundFailures
from .call_history import CallHistory
from .durations import OwnTimes, Predecessors, timed
from .identity import identify
from .link_flows import NO_FLOWS, LinkFlows
from .losses import Losses
from .node import CALLS_SENT_PER_COMMUNICATOR, PENDING_SENT, Details
from .origin import Origin, find_origin
from .pace import Pace
from .periods import Periods
from .progress import Progress
from .step_plans import StepPlans
from .training_thread import TrainingThread

# Rows kept while the analyzer is out of reach. They are running totals, so the newest are enough.
_BUFFERED_ROWS = 256
# Only this much of a gap between reads counts as waiting: the agent may have been suspended with the job.
_LONGEST_GAP_S = 2.0
# An agent inside the job checks four times a second. A gap this long means that it was paused with the job.
_PAUSED_GAP_S = 3.0
# A rank counts as quiet after this long. That is long enough that a busy job sends no standstills.
QUIET_AFTER_S = 0.45
_TAIL_RECORDS = 2048
# Less traffic than this says nothing about a link. Bytes count only when an operation ends, which can take seconds.
_BUSY_BYTES, _BUSY_WITHIN_S = 100_000, 8.0


class Rank:
    def __init__(self, ring: Ring, now: float, exits: Exits | None = None, *, own_agent: bool = False) -> None:
        """Track a ring. `own_agent` says that the job's `ccld run` hosts this agent, so both may be paused at once."""
        self.ring, self._exits, self.own_agent = ring, exits, own_agent
        self.resumed = False  # it continued after a pause, at `liveness_at` if it is alive
        self._spans_pause = False  # the times in the next records may include a pause
        self._origin = Origin()
        self.exit: Exit | None = None
        self.calls = CallHistory()
        self.header = ring.first_header
        self.found_at = self.run_seen_at = now
        self.process = 0
        self.identity: wire.Identity | None = None
        self.pid = 0
        self.writer: proc.Process | None = None  # the holder of the ring's lock, if visible
        self.skipped = False  # the latest read left it out, so its tables may be stale
        self.liveness = wire.LIVENESS_UNSPECIFIED
        self._progress, self._background_failures = Progress(), BackgroundFailures()
        self.read_at = self.moved_at = self.liveness_at = now
        self.communicators: Rows = np.empty(0, layout.COMMUNICATOR)
        self.peers: Rows = np.empty(0, layout.PEER)
        self.timings: Rows = np.empty(0, tables.TIMING)
        self.marks: Rows = np.empty(0, tables.MARK)
        self.pace, self.plans, self.periods = Pace(), StepPlans(), Periods()
        self._own_times = OwnTimes()
        self.thread, self._losses = TrainingThread(), Losses()
        self.pinned_cores = 0
        self.link_flows: Rows = NO_FLOWS
        self.tcp_flows: Sequence[wire.Flow] = ()
        self._links = LinkFlows(time.monotonic_ns() - self.age_ns())
        self._byte_totals: deque[tuple[float, int]] = deque()  # recent ones, with their times
        self._predecessors = Predecessors()
        self._paced_dropped = 0
        self._excerpted = False  # the hook times only some steps, so pace and periods use its excerpt records
        self._generation = -1
        self._details: tuple[object, Details] | None = None
        self._details_of: object = None
        self._memberships: dict[tuple[Any, ...], wire.Membership] = {}
        self._tail: Rows = np.empty(0, layout.RECORD)
        self._unfinished: Rows = np.empty(0, layout.OPERATION)

    @property
    def dead(self) -> bool:
        return self.liveness == wire.LIVENESS_DEAD

    @property
    def progress(self) -> int:
        return self._progress.value

    @property
    def activity(self) -> int:
        """Like `progress`, but it also grows with the operations of background threads."""
        return self._progress.activity

    @property
    def is_helper(self) -> bool:
        """Whether a rank started the process for a side world, as for saving checkpoints. One that trains is a rank."""
        return bool(self.header["notes"] & layout.NOTE_SIDE_WORLD and not self.header["steps"])

    @property
    def run_queue_ns(self) -> int | None:
        return self.thread.run_queue_ns

    @property
    def is_quiet(self) -> bool:
        """Whether the rank is dead or has made no recent progress, so that its tables are consistent."""
        return self.dead or (self.read_at - self.moved_at >= QUIET_AFTER_S and not self.skipped)

    @property
    def is_busy(self) -> bool:
        """Whether the rank's operations have recently moved enough data to measure its links."""
        return bool(self._byte_totals) and self._byte_totals[-1][1] - self._byte_totals[0][1] >= _BUSY_BYTES

    @property
    def foreign(self) -> bool:
        """Whether the process that writes the ring runs as another user than its owner, so must not be inspected."""
        return self.writer is not None and self.writer.user != self.ring.owner

    @property
    def exited_cleanly(self) -> bool:
        """Whether the rank exited with no error. `os._exit` counts too, if the rank destroyed its process group."""
        ending, departure = int(self.header["ending"]), int(self.header["departure"])
        exited = ending in (layout.ENDING_EXIT, layout.ENDING_EXIT_WITH_HANDLER)
        left = ending == layout.ENDING_NONE and departure == layout.DEPARTURE_ORDERLY
        failed = self.header["exception"] or departure == layout.DEPARTURE_LET_DOWN or (self.exit and self.exit.status)
        return self.dead and (exited or left) and not failed

    def close_if_unlinked(self) -> None:
        """Close a dead rank's ring if its file was removed, as by a new rank. An open file still takes memory."""
        if self.dead and not self.ring.closed and self.ring.is_unlinked():
            self.ring.close()

    def needs_read(self, now: float) -> bool:
        """Check the ring's header and lock, and return whether the rank needs a full read now."""
        if self.liveness == wire.LIVENESS_UNSPECIFIED or self.dead:
            return not self.dead
        header = self.ring.header()
        self._note_progress(header, now)
        # The analyzer must learn of a timeout before the dump that follows it can look like useful work.
        return self.ring.writer() is None or bool(header["notes"] & ~self.header["notes"] & layout.NOTE_TIMED_OUT)

    def read(self, now: float) -> None:
        if self.dead:
            self.read_at = now
            return
        first_read = self.liveness == wire.LIVENESS_UNSPECIFIED
        self._read_liveness(now)  # first, so that what is read after a death is final
        self.header = self.ring.header()
        self._read_identity(now)
        inspected = 0 if self.dead or self.foreign or not self.writer else self.pid
        self.thread.read(inspected, self.header)
        self._losses.read(inspected, self.header, now, dead=self.dead)
        self.communicators = self.ring.communicators(self.header)
        self._note_progress(self.header, now)
        self._byte_totals.append((now, sum(self.communicators["bytes"].tolist())))
        while len(self._byte_totals) > 2 and now - self._byte_totals[0][0] > _BUSY_WITHIN_S:
            self._byte_totals.popleft()
        peers = self.ring.peers()
        self.peers = (
            peers.compress(layout.in_communicators(peers, self.communicators["number"])) if len(peers) else peers
        )
        records = self.ring.new_records(self.header, last_time=self.dead)
        after_loss = self.ring.dropped != self._paced_dropped
        if not self._excerpted and (records["kind"] == layout.RECORD_EXCERPT).any():
            self._excerpted, after_loss, self.periods = True, True, Periods()
        self.plans.read(
            self.header, records[:0] if self._excerpted else records, self.communicators, after_loss=after_loss
        )
        if self._spans_pause:
            self._spans_pause = False
            self._forget_times()
        elif len(records):
            finished = timed(records)
            self.timings = _buffered(self.timings, sampling.timings(finished, self._predecessors))
            if self._excerpted:
                finished = timed(records, layout.RECORD_EXCERPT)
            own_times = self._own_times.of(finished, self.communicators, after_loss=after_loss)
            self.pace.add(own_times, after_loss=after_loss)
            self.periods.add(records, own_times, self.ring.dropped - self._paced_dropped)
            self._paced_dropped = self.ring.dropped
        if len(records):
            self.marks = _buffered(self.marks, sampling.marks(self.calls.add(records), self.communicators))
            self._background_failures.add(records, self.communicators)
            surplus = len(self._tail) + len(records) - _TAIL_RECORDS
            self._tail = layout.joined(self._tail[max(surplus, 0) :], records[-_TAIL_RECORDS:])
        self.periods.close(now, self.identity.world_size if self.identity else 0, last_time=self.dead)
        if self.communicators["clock"].any():
            self.link_flows = self._links.read(self.ring.links(), self.communicators, time.monotonic_ns())
        if self.is_quiet:
            self._unfinished = self.ring.unfinished()
            self._note_progress(self.ring.header(), now)  # the rank may have continued during these reads
        if first_read and self.dead:
            # The ring may be left from an earlier attempt, so date the death by the rank's last operation.
            idle_ns = time.monotonic_ns() - int(self._tail["submitted_ns"].max(initial=0))
            self.moved_at = self.liveness_at = now - max(min(idle_ns, self.age_ns()), 0) / 1e9

    def age_ns(self) -> int:
        return max(time.clock_gettime_ns(time.CLOCK_BOOTTIME) - int(self.header["opened_ns"]), 0)

    def details(self, gpu: wire.Gpu | None) -> Details:
        if self._details is not None and self._details_of is self.header:  # not read since
            return self._details[1]
        self._details_of = self.header
        rows = layout.tuples(self.communicators, "number", "id", "rank", "size", "clock", "name")
        exception, losses = layout.text(self.header["exception"]), self._losses.report
        source = self.identity, self.pid, self._origin, gpu, rows, exception, losses, bytes(self.header["joining_with"])
        if self._details is None or self._details[0] != source:
            identity = wire.Identity(pid=self.pid, gpu=gpu, **self._origin._asdict())
            identity.MergeFrom(self.identity or wire.Identity())
            self._memberships = {row: self._memberships.get(row) or _membership(*row) for row in rows}
            memberships, opened_ns = list(self._memberships.values()), int(self.header["opened_ns"])
            self._details = source, Details(identity, opened_ns, memberships, exception, self._joining_with(), losses)
        return self._details[1]

    def pending(self) -> list[wire.Operation]:
        return messages(wire.Operation, self.pending_rows())

    def pending_rows(self) -> Rows:
        """Return the operations that failed since the last success, then the running and the unstarted ones."""
        finished = self._tail.compress(self._tail["kind"] == layout.RECORD_FINISH)
        finished = finished.compress(finished["flags"] & codes.UNOBSERVABLE == 0)  # as when clean-up drops a Work
        succeeded = np.flatnonzero(finished["flags"] & codes.FAILED == 0)
        failed = finished[succeeded[-1] + 1 :] if len(succeeded) else finished
        failed = layout.joined(failed, self._background_failures.records)
        failures = layout.converted(failed[:PENDING_SENT], tables.OPERATION)
        failures["started"] = failed["start_ns"][:PENDING_SENT] != 0
        running = self._unfinished["state"] & np.uint64(0xFF) == layout.PHASE_STARTED
        indices = np.concatenate([running.nonzero()[0][:PENDING_SENT], (~running).nonzero()[0][:PENDING_SENT]])
        slots = self._unfinished.take(indices)
        unfinished = layout.converted(slots, tables.OPERATION)
        unfinished["started"] = running[indices]
        # For the hook's operations, `channels_started` says that the rank has waited for the operation.
        for column, flag in (("occupying", codes.DEFERRED), ("channels_started", codes.ASYNC)):
            unfinished["flags"][slots[column] != 0] &= ~np.uint16(flag)
        return layout.joined(failures, unfinished)

    def unconfirmed(self) -> bool:
        """Return whether the probe could not see if the rank's last operation finished."""
        if self.header["notes"] & layout.NOTE_UNCONFIRMED:
            return True
        finished = self._tail.compress(self._tail["kind"] == layout.RECORD_FINISH)
        latest = finished[finished["submitted_ns"] == finished["submitted_ns"].max(initial=0)]
        return bool((latest["flags"] & (codes.UNOBSERVABLE | codes.UNTRUSTED)).any())

    def last_calls(self, communicator: int, calls: int) -> list[wire.Operation]:
        return messages(wire.Operation, self.calls.between(communicator, calls - CALLS_SENT_PER_COMMUNICATOR, calls))

    def _joining_with(self) -> list[wire.RankRange]:
        terms = re.findall(r"(\d{1,7}):(\d{1,7}):(\d{1,7})", layout.text(self.header["joining_with"]), re.ASCII)
        ranges = [wire.RankRange(first=int(first), stride=int(step), count=int(count)) for first, step, count in terms]
        return [one for one in ranges if one.first + max(one.stride, 1) * (one.count - 1) < LARGEST_COMMUNICATOR]

    def _note_progress(self, header: Any, now: float) -> None:
        gap_s, self.read_at = now - self.read_at, now
        self.moved_at = min(self.moved_at + max(gap_s - _LONGEST_GAP_S, 0), now)
        if self.own_agent and gap_s > _PAUSED_GAP_S:
            self._resume(now)
        if self._progress.read(self.ring, header, self.communicators):
            self.moved_at = now

    def _resume(self, now: float) -> None:
        """Restart the rank's wait timers, because the time that a job was paused is not a stall."""
        self.moved_at, self.resumed, self._spans_pause = now, True, True
        if not self.dead:
            self.liveness_at = now

    def _forget_times(self) -> None:
        """Drop the unsent timings and those of the current step, because they may include a pause of the job."""
        self.timings, self.periods, self._predecessors = self.timings[:0], Periods(), Predecessors()
        self.pace.add(self._own_times.of(self._tail[:0], self.communicators, after_loss=True), after_loss=True)

    def _is_stopped(self, pid: int, stat: proc.Stat, now: float) -> bool:
        # Reading a process's cgroups takes a kernel-wide lock, so skip it for a rank that makes progress.
        still = self.liveness != wire.LIVENESS_ALIVE or now - self.moved_at >= QUIET_AFTER_S
        return stat.stopped or (still and is_frozen(pid))

    def _read_liveness(self, now: float) -> None:
        writer, since = self.ring.writer(), now
        stat = proc.read_stat(writer) if writer else None
        if not (writer and stat):
            self.writer = None
        elif self.writer is None or self.writer[:2] != (writer, stat.start_ticks):
            self.writer = proc.describe(writer)
            self._origin = find_origin(self.writer) if self.writer and not self.foreign else Origin()
        if self.foreign:
            writer, stat = 0, None
        self.pinned_cores = proc.pinned_cores(writer) if writer else 0
        if writer is None:
            liveness = wire.LIVENESS_DEAD
            if not self.pid and self.header["pid_namespace"] == os.stat("/proc/self/ns/pid").st_ino:
                self.pid = int(self.header["pid"]) % 2**32  # unverified, so only for display and never to be acted on
            if self._exits and self.exit:
                self._exits.record_now(self.exit)
                since = min(self.exit.at or now, now)
        else:
            self.pid = writer
            if self._exits and writer and not self.exit:
                self.exit = self._exits.watch(writer)
            liveness = wire.LIVENESS_STOPPED if stat and self._is_stopped(writer, stat, now) else wire.LIVENESS_ALIVE
        if liveness != self.liveness:
            if self.liveness == wire.LIVENESS_STOPPED and liveness == wire.LIVENESS_ALIVE:
                self._resume(now)
            self.liveness, self.liveness_at = liveness, since

    def _read_identity(self, now: float) -> None:
        if self.is_helper:
            return  # with no identity, it is never reported
        generation = int(self.header["identity_generation"])
        if generation == self._generation or generation % 2 or self.ring.header()["identity_generation"] != generation:
            return
        self._generation, run = generation, self.identity.run if self.identity else ""
        self.process, self.identity = identify(self.header, self.ring.owner) or (0, None)
        if self.identity and self.identity.run != run:
            self.run_seen_at = now


def _buffered(earlier: Rows, rows: Rows) -> Rows:
    return (layout.joined(earlier, rows) if len(earlier) else rows)[-_BUFFERED_ROWS:]


def _membership(number: int, shared_id: int, local_rank: int, size: int, clock: int, name: bytes) -> wire.Membership:
    return wire.Membership(
        number=number, id=shared_id, local_rank=local_rank, size=size, name=layout.text(name), gpu_clock=bool(clock)
    )
