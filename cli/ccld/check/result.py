"""The result types of `ccld check`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Status = Literal["skipped", "ok", "warning", "failed"]
_MILDEST_FIRST: tuple[Status, ...] = "skipped", "ok", "warning", "failed"


class Result(NamedTuple):
    """One check's status, the sentences that say what it saw, and the fixes that it suggests."""

    status: Status
    seen: tuple[str, ...]
    cures: tuple[str, ...] = ()


class Launch(NamedTuple):
    """The time of one kernel launch: with one synchronization after many launches, and with one after each."""

    device: str
    sequential_us: float
    synchronized_us: float


class Outcome(NamedTuple):
    """The results of all checks on a node."""

    results: dict[str, Result]  # by the check's name
    launch: Launch | None

    @property
    def ok(self) -> bool:
        return all(result.status != "failed" for result in self.results.values())


def skipped(why: str) -> Result:
    return Result("skipped", (why,))


def ok(seen: str) -> Result:
    return Result("ok", (seen,))


def warning(seen: str, cure: str) -> Result:
    return Result("warning", (seen,), (cure,))


def failed(seen: str, cure: str) -> Result:
    return Result("failed", (seen,), (cure,))


def together(results: Sequence[Result]) -> Result:
    """Merge several results into one. It has the worst status, lists the worst findings first, and repeats no fix."""
    ordered = sorted(results, key=lambda result: -_MILDEST_FIRST.index(result.status))
    cures = dict.fromkeys(cure for result in ordered for cure in result.cures)
    return Result(ordered[0].status, tuple(line for result in ordered for line in result.seen), tuple(cures))
