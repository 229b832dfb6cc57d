"""Tracks which deaths the analyzer has confirmed. A batch that was only sent may still be lost with its stream."""

from collections.abc import Set

from ccld_proto.v1 import telemetry_pb2 as wire


class Receipts:
    def __init__(self) -> None:
        self._latest = 0
        self._numbers: dict[int, int] = {}  # by process, the receipt that covers its death

    def ask(self, batch: wire.Batch, reported_dead: Set[int]) -> None:
        """Ask for a receipt in `batch`, the last of a report, if `reported_dead` has a new death."""
        if reported_dead - self._numbers.keys():
            self._latest = batch.receipt = self._latest + 1
        self._numbers = {process: self._numbers.get(process, self._latest) for process in reported_dead}

    def confirmed(self, request: wire.Request) -> set[int]:
        """Return the dead processes that the analyzer no longer needs. While it refuses some ranks, return none."""
        receipt = 0 if request.refusal else request.receipt
        return {process for process, number in self._numbers.items() if number <= receipt}.difference(request.keep)
