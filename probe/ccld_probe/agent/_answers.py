"""What the analyzer has asked for. Stacks, link counters and old calls stay on the node until it does."""

from collections.abc import Hashable, Sequence
from pathlib import Path

from ccld_proto.v1 import telemetry_pb2 as wire

from . import _proc
from ._examination import Examination
from ._latecomers import Latecomers
from ._rank import Rank
from ._surveys import Surveys

# About 1 MB. The rest is answered in the next batch.
_CALLS_PER_BATCH = 32768


class Answers:
    """One for each stream, like the encoder."""

    def __init__(self, directory: Path) -> None:
        self._examinations: dict[Hashable, Examination] = {}
        self._surveys = Surveys()
        self._latecomers = Latecomers(directory)
        self._answered: set[tuple[int, int, int, int]] = set()
        self._pids: frozenset[int] = frozenset()

    def add(self, batch: wire.Batch, request: wire.Request, ranks: Sequence[Rank]) -> None:
        known = {rank.process: rank for rank in ranks if rank.identity is not None}
        resting = {process: rank for process, rank in known.items() if rank.at_rest and not rank.dead}
        late = self._latecomers.pids(frozenset((s.meeting, rank) for s in request.searches for rank in s.ranks))
        self._pids = frozenset([*(rank.pid for rank in ranks if not rank.dead), *late.values()])
        earlier, self._examinations = self._examinations, {}

        def examine(key: Hashable, pid: int) -> Examination:
            self._examinations[key] = earlier.pop(key) if key in earlier else Examination(pid, lambda: self._pids)
            return self._examinations[key]

        for process in resting.keys() & request.examine:
            rank = resting[process]
            batch.examinations.append(examine((process, rank.progress), rank.pid).report(process))
        for (meeting, number), pid in late.items():
            if stat := _proc.read_stat(pid):
                report = examine((meeting, number, pid), pid).report()
                batch.latecomers.add(meeting=meeting, rank=number, pid=pid, stopped=stat.stopped, examination=report)
        for examination in earlier.values():
            examination.close()
        batch.surveys.extend(self._surveys.report([resting[process] for process in resting.keys() & request.survey]))
        self._add_calls(batch, request, known)

    def close(self) -> None:
        self.add(wire.Batch(), wire.Request(), [])

    def _add_calls(self, batch: wire.Batch, request: wire.Request, ranks: dict[int, Rank]) -> None:
        wanted = {(asked.process, asked.communicator, asked.after, asked.last) for asked in request.calls}
        self._answered &= wanted
        room = _CALLS_PER_BATCH
        for process, communicator, after, last in sorted(wanted - self._answered):
            if process in ranks and room > 0:
                calls = ranks[process].calls.between(communicator, after, last)
                batch.calls.add(process=process, communicator=communicator, after=after, last=last, operations=calls)
                self._answered.add((process, communicator, after, last))
                room -= len(calls)
