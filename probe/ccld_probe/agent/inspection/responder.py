"""Answers the analyzer's requests. Stacks, link counters and older calls stay on the host until it asks."""

import time
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from ccld_proto.rows import messages
from ccld_proto.v1 import telemetry_pb2 as wire

from .. import proc
from ..collectors.nvml import Nvml
from ..freezer import is_frozen
from ..ranks.progress import in_background
from ..ranks.rank import Rank
from .examination import Examination
from .latecomers import Latecomers, Place
from .starters import Starters
from .surveys import Surveys
from .transfers import Channels
from .watch_list import WatchList

# About 1 MB. The rest is answered in the next batch.
_CALLS_PER_BATCH = 32768
# Each answer takes a search of the rank's calls, so a short one counts as this many.
_CALLS_PER_ANSWER = 128
# Answers that would take a batch past this go in another.
_BATCH_BYTES = 4 << 20


class Responder:
    def __init__(self, directory: Path, run: str | None = None) -> None:
        self.nvml: Nvml | None = None  # set once the agent runs its collectors
        self._examinations: dict[Hashable, Examination] = {}
        self._surveys = Surveys()
        self._latecomers, self._starters = Latecomers(directory, own_agent=run is not None), Starters(directory, run)
        self._answered: set[tuple[int, int, int, int]] = set()
        self._pids: frozenset[int] = frozenset()
        # Ranks are listed with their progress, so that one which moves is no longer watched for an old stream.
        self._to_examine, self._to_survey = WatchList[tuple[int, int]](), WatchList[tuple[int, int]]()
        self._to_search, self._to_start = WatchList[Place](), WatchList[int]()
        self._starts_asked: frozenset[int] = frozenset()

    def change_stream(self, *, connected: bool) -> None:
        """Prepare for a lost or new stream to the analyzer: keep watching the same ranks, and resend all answers."""
        for wanted in (self._to_examine, self._to_survey, self._to_search, self._to_start):
            wanted.change_stream(time.monotonic(), connected=connected)
        self._answered.clear()
        self._starts_asked = frozenset()
        self._surveys.resend()
        for examination in self._examinations.values():
            examination.resend_stack()

    def add(self, batches: list[wire.Batch], request: wire.Request, ranks: Sequence[Rank]) -> None:
        """Add the answers to a request to the last batch, and append more batches if they do not fit."""
        room = _BATCH_BYTES
        for answer in self._answers(request, ranks):
            size = answer.ByteSize()
            if size > room:
                batches.append(wire.Batch(host=batches[-1].host, answers_requests=True))
                room = _BATCH_BYTES
            batches[-1].MergeFrom(answer)
            room -= size

    def watch(self, request: wire.Request, ranks: Sequence[Rank]) -> None:
        """Keep inspecting ranks while there is no analyzer to send the answers to."""
        self.add([wire.Batch()], request, ranks)

    def close(self) -> None:
        self._to_search = WatchList()
        self._starters.close()
        self.add([], wire.Request(), [])

    def _answers(self, request: wire.Request, ranks: Sequence[Rank]) -> Iterator[wire.Batch]:
        known = {rank.process: rank for rank in ranks if rank.identity is not None}
        quiet = {process: rank for process, rank in known.items() if rank.is_quiet and not rank.dead}
        now = time.monotonic()

        def chosen(wanted: WatchList[tuple[int, int]], asked: Sequence[int]) -> list[Rank]:
            subjects = wanted.update(((one, quiet[one].progress) for one in quiet.keys() & asked), now)
            return [rank for process, rank in quiet.items() if (process, rank.progress) in subjects]

        sought = ((search.meeting, rank) for search in request.searches for rank in search.ranks)
        late = self._latecomers.found(frozenset(self._to_search.update(sought, now)))
        with_ring = {rank.pid: rank.identity for rank in ranks if rank.identity and not rank.dead}
        starters = list(self._starters.report(with_ring, now))
        ringless = [*(one.process for one in late), *(one for one, _ in starters)]
        live = (rank.pid for rank in ranks if not (rank.dead or rank.is_helper))  # a helper works for its rank
        self._pids = frozenset([*live, *(one.pid for one in ringless)])
        earlier, self._examinations = self._examinations, {}

        def examine(key: Hashable, pid: int, expected: proc.Process | None, rank: Rank | None = None) -> Examination:
            if (examination := earlier.pop(key, None)) is None:
                own = (rank.thread, _channels(rank)) if rank else (None, None)
                examination = Examination(pid, lambda: self._pids, expected, *own)
            self._examinations[key] = examination
            return self._examinations[key]

        for rank in chosen(self._to_examine, request.examine):
            # If /proc could not describe the lock's holder, it may not be the ring owner's process.
            pid = rank.pid if rank.writer else 0
            examination = examine((rank.process, rank.progress, rank.writer), pid, rank.writer, rank)
            yield wire.Batch(examinations=[examination.report(rank.process)])
        for (meeting, number), one, tenant, is_watched in late:
            if (stat := proc.read_stat(one.pid)) and stat.start_ticks == one.start_ticks:
                found = wire.Latecomer(meeting=meeting, rank=number, pid=one.pid, tenant=tenant)
                if is_watched:
                    found.examination.CopyFrom(examine((meeting, number, one), one.pid, one).report())
                    found.stopped = stat.stopped or is_frozen(one.pid)
                yield wire.Batch(latecomers=[found]) if is_watched else wire.Batch(unwatched=[found])
        watched, asked_before = self._to_start.update(request.starts, now), self._starts_asked
        self._starts_asked = frozenset(request.starts)
        for one, starter in starters:
            key = (meeting := starter.identity.meeting), starter.identity.rank, one
            # Time that it was stopped, alone or with this agent, is no stall. So its examination begins again.
            if meeting in watched and not (starter.ended or starter.stopped or self._starters.was_paused):
                examination = self._examinations.get(key) or examine(key, one.pid, one)
                if meeting not in asked_before:  # the analyzer may have had no attempt to keep the stack in
                    examination.resend_stack()
                starter.examination.CopyFrom(examination.report())
            yield wire.Batch(starters=[starter])
        for examination in earlier.values():
            examination.close()
        for survey in self._surveys.report(chosen(self._to_survey, request.survey), self.nvml):
            yield wire.Batch(surveys=[survey])
        yield from self._calls(request, known)

    def _calls(self, request: wire.Request, ranks: dict[int, Rank]) -> Iterator[wire.Batch]:
        wanted = {(one.process, one.communicator, one.after, one.last) for one in request.calls}
        self._answered &= wanted
        room = _CALLS_PER_BATCH
        for asked in sorted(wanted - self._answered):
            process, number, after, last = asked
            if process in ranks and room > 0:
                calls = messages(wire.Operation, ranks[process].calls.between(number, after, last))
                self._answered.add(asked)
                room -= max(len(calls), _CALLS_PER_ANSWER)
                answer = wire.Calls(process=process, communicator=number, after=after, last=last, operations=calls)
                yield wire.Batch(calls=[answer])


def _channels(rank: Rank) -> Channels:
    port = rank.identity.rendezvous.port if rank.identity else 0
    return Channels(port, collectives_running=bool(in_background(rank.communicators).any() or len(rank.pending_rows())))
