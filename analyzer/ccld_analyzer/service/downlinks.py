"""Routes the rules' requests, such as for a rank's stack, to the agents that can answer them."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ccld_proto.v1 import telemetry_pb2 as wire

from ..ingest.attempts import Attempt
from ..state.requests import Requests

# No agent is known for a rank that has no ring, so all agents are asked to look for it. If more ranks than this are
# missing, only the agents of their neighbouring ranks are asked.
_MAX_SOUGHT_EVERYWHERE = 256


class Downlink:
    """The channel from the analyzer to one agent. It holds only the latest request, which replaces earlier ones."""

    def __init__(self) -> None:
        self.request = wire.Request()
        self.changed = asyncio.Event()
        self.processes: set[int] = set()
        self.receipt = 0  # the latest receipt that the agent asked for; the next review sends it

    def ask(self, request: wire.Request) -> None:
        if self.request.farewell:
            request = wire.Request(calls=request.calls, farewell=True)
        elif self.request.refusal:
            request.refusal = self.request.refusal
        if request != self.request:
            self.request = request
            self.changed.set()

    def confirm_leaving(self) -> None:
        self.ask(wire.Request(calls=self.request.calls, farewell=True))

    def refuse(self, why: str) -> None:
        if why != self.request.refusal:
            self.request.refusal = why
            self.changed.set()


class Downlinks:
    def __init__(self) -> None:
        self._open: set[Downlink] = set()
        # Two agents can read one ring, as when `ccld run` reads it once more before it exits.
        self._by_process: dict[int, list[Downlink]] = {}
        self._asked: object = None  # the last arguments of `ask`; None if the agents have changed since

    def __len__(self) -> int:
        return len(self._open)

    def open(self) -> Downlink:
        downlink, self._asked = Downlink(), None
        self._open.add(downlink)
        return downlink

    def close(self, downlink: Downlink) -> None:
        self._open.remove(downlink)
        for process in downlink.processes:
            if others := [other for other in self._by_process.pop(process, ()) if other is not downlink]:
                self._by_process[process] = others

    def note_batch(self, downlink: Downlink, batch: wire.Batch) -> None:
        """Learn from a batch which processes this agent reads."""
        if batch.receipt > downlink.receipt:
            downlink.receipt, self._asked = batch.receipt, None
        for update in batch.ranks:
            if update.HasField("identity") and update.process not in downlink.processes:
                downlink.processes.add(update.process)
                self._by_process.setdefault(update.process, []).append(downlink)
                self._asked = None

    def forget(self, attempt: Attempt) -> None:
        for process in attempt.processes.values():
            for downlink in self._by_process.pop(process, ()):
                downlink.processes.discard(process)

    def ask(
        self,
        requests: Iterable[tuple[Attempt, Requests]],
        *,
        shedding: bool = False,
        keep: Sequence[int] = (),
        repeat: Sequence[int] = (),
    ) -> None:
        """Send each agent its part of the requests, and of the dead processes whose rings it must `keep`.

        The agents of the processes in `repeat` are asked for complete reports.
        """
        wanted = [(attempt, asked) for attempt, asked in requests if asked != Requests()]
        spellings = [len(attempt.meetings) for attempt, _ in wanted]
        if self._asked == (wanted, shedding, keep, repeat, spellings):
            return
        self._asked = wanted, shedding, keep, repeat, spellings
        outgoing: dict[Downlink, wire.Request] = defaultdict(lambda: wire.Request(shedding=shedding))
        for attempt, asked in wanted:
            self._add(outgoing, attempt, asked)
        for process in keep:
            for downlink in self._by_process.get(process, ()):
                outgoing[downlink].keep.append(process)
        for process in repeat:
            for downlink in self._by_process.get(process, ()):
                outgoing[downlink].repeat = True
        for downlink in self._open:
            outgoing[downlink].receipt = downlink.receipt
            downlink.ask(outgoing[downlink])

    def _add(self, outgoing: dict[Downlink, wire.Request], attempt: Attempt, requests: Requests) -> None:
        def by_downlink(ranks: set[int]) -> Iterable[tuple[Downlink, list[int]]]:
            processes = defaultdict(list)
            for process in map(attempt.processes.get, sorted(ranks)):
                for downlink in self._by_process.get(process or 0, ()):
                    processes[downlink].append(process or 0)
            return processes.items()

        for downlink, processes in by_downlink(requests.examine):
            outgoing[downlink].examine.extend(processes)
        for downlink, processes in by_downlink(requests.survey):
            outgoing[downlink].survey.extend(processes)
        for rank, communicator, after, last in requests.calls:
            for downlink, (process,) in by_downlink({rank}):
                outgoing[downlink].calls.add(process=process, communicator=communicator, after=after, last=last)
        for downlink in self._open if requests.starters else ():
            outgoing[downlink].starts.extend(sorted(attempt.meetings))
        if not requests.search:
            return
        sought, per_node, meetings = sorted(requests.search), attempt.job.local_world_size, sorted(attempt.meetings)
        if len(sought) <= _MAX_SOUGHT_EVERYWHERE or not per_node or attempt.job.one_host:
            searches = [wire.Search(meeting=meeting, ranks=sought) for meeting in meetings]
            for downlink in self._open:
                outgoing[downlink].searches.extend(searches)
            return
        for node, ranks in itertools.groupby(sought, lambda rank: rank // per_node):
            missing = list(ranks)
            for downlink, _ in by_downlink(set(range(node * per_node, (node + 1) * per_node)[:_MAX_SOUGHT_EVERYWHERE])):
                outgoing[downlink].searches.extend(wire.Search(meeting=meeting, ranks=missing) for meeting in meetings)
