"""Sends each of the engine's wishes to the agent that can grant it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from ccld_proto.v1 import telemetry_pb2 as wire

from ..state._wishes import Wishes
from ._attempts import Attempt


class Downlink:
    """The way back to one agent. Only the latest request matters, so none queues."""

    def __init__(self) -> None:
        self.request = wire.Request()
        self.changed = asyncio.Event()

    def ask(self, request: wire.Request) -> None:
        if self.request.farewell:
            request = wire.Request(calls=request.calls, farewell=True)
        if request != self.request:
            self.request = request
            self.changed.set()

    def bid_farewell(self) -> None:
        self.ask(wire.Request(calls=self.request.calls, farewell=True))


class Downlinks:
    def __init__(self) -> None:
        self._processes: dict[Downlink, set[int]] = {}
        # Two agents can read one ring, as when `ccld run` takes a last look.
        self._by_process: dict[int, list[Downlink]] = {}

    def __len__(self) -> int:
        return len(self._processes)

    def open(self) -> Downlink:
        downlink = Downlink()
        self._processes[downlink] = set()
        return downlink

    def close(self, downlink: Downlink) -> None:
        for process in self._processes.pop(downlink):
            if others := [other for other in self._by_process.pop(process, ()) if other is not downlink]:
                self._by_process[process] = others

    def heard(self, downlink: Downlink, batch: wire.Batch) -> None:
        processes = self._processes[downlink]
        for update in batch.ranks:
            if update.HasField("identity") and update.process not in processes:
                processes.add(update.process)
                self._by_process.setdefault(update.process, []).append(downlink)

    def forget(self, attempt: Attempt) -> None:
        for process in attempt.processes.values():
            for downlink in self._by_process.pop(process, ()):
                self._processes[downlink].discard(process)

    def ask(self, wishes: Iterable[tuple[Attempt, Wishes]]) -> None:
        requests: dict[Downlink, wire.Request] = defaultdict(wire.Request)
        for attempt, wished in wishes:
            self._add(requests, attempt, wished)
        nothing = wire.Request()
        for downlink in self._processes:
            downlink.ask(requests.get(downlink, nothing))

    def _add(self, requests: dict[Downlink, wire.Request], attempt: Attempt, wishes: Wishes) -> None:
        def about(rank: int) -> Iterable[tuple[wire.Request, int]]:
            process = attempt.processes.get(rank, 0)
            return ((requests[downlink], process) for downlink in self._by_process.get(process, ()))

        for rank in sorted(wishes.examine):
            for request, process in about(rank):
                request.examine.append(process)
        for rank in sorted(wishes.survey):
            for request, process in about(rank):
                request.survey.append(process)
        for rank, communicator, after, last in wishes.calls:
            for request, process in about(rank):
                request.calls.add(process=process, communicator=communicator, after=after, last=last)
        if wishes.search and attempt.meeting:
            # No agent is known for a rank that has no ring.
            search = wire.Search(meeting=attempt.meeting, ranks=sorted(wishes.search))
            for downlink in self._processes:
                requests[downlink].searches.append(search)
