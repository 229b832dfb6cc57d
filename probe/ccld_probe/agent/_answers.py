"""What the analyzer has asked for. Stacks, link counters and old calls stay on the node until it does."""

import time
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from ccld_proto.rows import messages
from ccld_proto.v1 import telemetry_pb2 as wire

from . import proc
from ._examination import Examination
from ._latecomers import Latecomers, Place
from ._surveys import Surveys
from ._wanted import Wanted
from .collectors._hardware import Hardware
from .freezer import is_frozen
from .ranks.rank import Rank

# About 1 MB. The rest is answered in the next batch.
_CALLS_PER_BATCH = 32768
# Each answer is a search of a rank's calls, so a short one counts as so many.
_CALLS_PER_ANSWER = 128
# Answers that would take a batch past this go in another.
_BATCH_BYTES = 4 << 20


class Answers:
    def __init__(self, directory: Path, hardware: Hardware | None = None) -> None:
        self._examinations: dict[Hashable, Examination] = {}
        self._surveys = Surveys(hardware)
        self._latecomers = Latecomers(directory)
        self._answered: set[tuple[int, int, int, int]] = set()
        self._pids: frozenset[int] = frozenset()
        # A rank is wanted with its progress, so that one which moves is no longer watched for an earlier stream.
        self._to_examine, self._to_survey = Wanted[tuple[int, int]](), Wanted[tuple[int, int]]()
        self._to_search = Wanted[Place]()

    def change_stream(self, hardware: Hardware | None, *, connected: bool) -> None:
        """Go on watching the same ranks, and tell the next stream everything again."""
        for wanted in (self._to_examine, self._to_survey, self._to_search):
            wanted.change_stream(time.monotonic(), connected=connected)
        self._answered.clear()
        self._surveys.change_stream(hardware)
        for examination in self._examinations.values():
            examination.tell_stack_again()

    def add(self, batches: list[wire.Batch], request: wire.Request, ranks: Sequence[Rank]) -> None:
        room = _BATCH_BYTES
        for answer in self._answers(request, ranks):
            size = answer.ByteSize()
            if size > room:
                batches.append(wire.Batch(host=batches[-1].host, answers_requests=True))
                room = _BATCH_BYTES
            batches[-1].MergeFrom(answer)
            room -= size

    def watch(self, request: wire.Request, ranks: Sequence[Rank]) -> None:
        """Do what `add` does, with no analyzer to answer."""
        self.add([wire.Batch()], request, ranks)

    def close(self) -> None:
        self._to_search = Wanted()
        self.add([], wire.Request(), [])

    def _answers(self, request: wire.Request, ranks: Sequence[Rank]) -> Iterator[wire.Batch]:
        known = {rank.process: rank for rank in ranks if rank.identity is not None}
        resting = {process: rank for process, rank in known.items() if rank.is_quiet and not rank.dead}
        now = time.monotonic()

        def chosen(wanted: Wanted[tuple[int, int]], asked: Sequence[int]) -> list[Rank]:
            subjects = wanted.update(((one, resting[one].progress) for one in resting.keys() & asked), now)
            return [rank for process, rank in resting.items() if (process, rank.progress) in subjects]

        sought = ((search.meeting, rank) for search in request.searches for rank in search.ranks)
        late = self._latecomers.processes(frozenset(self._to_search.update(sought, now)))
        self._pids = frozenset([*(rank.pid for rank in ranks if not rank.dead), *(one.pid for one in late.values())])
        earlier, self._examinations = self._examinations, {}

        def examine(key: Hashable, pid: int, meant: proc.Process | None) -> Examination:
            self._examinations[key] = (
                earlier.pop(key) if key in earlier else Examination(pid, lambda: self._pids, meant)
            )
            return self._examinations[key]

        for rank in chosen(self._to_examine, request.examine):
            process = rank.process
            # A writer that could not be described is not known to be the ring's owner's.
            examination = examine((process, rank.progress, rank.writer), rank.pid if rank.writer else 0, rank.writer)
            yield wire.Batch(examinations=[examination.report(process)])
        for (meeting, number), one in late.items():
            if (stat := proc.read_stat(one.pid)) and stat.start_ticks == one.start_ticks:
                answer, report = wire.Batch(), examine((meeting, number, one), one.pid, one).report()
                answer.latecomers.add(
                    meeting=meeting,
                    rank=number,
                    pid=one.pid,
                    stopped=stat.stopped or is_frozen(one.pid),
                    examination=report,
                )
                yield answer
        for examination in earlier.values():
            examination.close()
        for survey in self._surveys.report(chosen(self._to_survey, request.survey)):
            yield wire.Batch(surveys=[survey])
        yield from self._calls(request, known)

    def _calls(self, request: wire.Request, ranks: dict[int, Rank]) -> Iterator[wire.Batch]:
        wanted = {(asked.process, asked.communicator, asked.after, asked.last) for asked in request.calls}
        self._answered &= wanted
        room = _CALLS_PER_BATCH
        for process, communicator, after, last in sorted(wanted - self._answered):
            if process in ranks and room > 0:
                calls = messages(wire.Operation, ranks[process].calls.between(communicator, after, last))
                answer = wire.Calls(
                    process=process, communicator=communicator, after=after, last=last, operations=calls
                )
                self._answered.add((process, communicator, after, last))
                room -= max(len(calls), _CALLS_PER_ANSWER)
                yield wire.Batch(calls=[answer])
