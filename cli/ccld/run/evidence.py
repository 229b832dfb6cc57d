"""What `--on-hang stop` saves before it ends the job: the report, and where each of this node's ranks stood."""

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from ccld_analyzer.schema.report import Report
from ccld_analyzer.schema.verdicts import Severity
from ccld_analyzer.state.operations import dtype_name, function_name
from ccld_probe.agent import _stacks
from ccld_probe.agent.ranks.rank import Rank
from ccld_probe.agent.ranks.rings import Rings
from ccld_probe.agent.ring import layout
from ccld_proto import codes
from ccld_proto.v1 import telemetry_pb2 as wire

from .._messages import plain
from .report_file import as_json, replace_file

_log = logging.getLogger("ccld")
# For gathering, and again for saving. The job is stopped whatever has been saved: the disk may be what it hangs on.
_PATIENCE_S = 10.0
# Two reads this far apart tell whether a rank is at rest.
_BETWEEN_READS_S = 0.5


class Evidence:
    """Gathered when it is made. Its folder tells scripts that ccld has stopped the job, so it is saved only then."""

    def __init__(self, report: Report, beside: Path, rings: Path, run: str) -> None:
        # The same on every node, and another when the job is run again and hangs at the same place.
        cause = next((one for one in report.diagnoses if one.severity == Severity.CRITICAL), None)
        found_at, name = (cause.detected_at, cause.id) if cause else (datetime.now(UTC), "")
        self._folder = beside / f"ccld-evidence-{found_at:%Y%m%dT%H%M%SZ}-{''.join(filter(str.isalnum, name))}"
        self._texts = {"report.json": as_json(report)}
        _try_in_time("reading the ranks", lambda: self._texts.update(_gather(rings, run)))

    def save(self) -> None:
        _try_in_time(f"saving the evidence in {self._folder}", self._write)

    def discard(self) -> None:
        _try_in_time(f"removing {self._folder}", lambda: shutil.rmtree(self._folder, ignore_errors=True))

    def _write(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)  # every node's `ccld run` adds its own ranks
        for name, text in list(self._texts.items()):
            replace_file(self._folder / name, text)
        _log.warning("the report, and each rank's stack and last calls, are in %s.", self._folder)


def _try_in_time(what: str, work: Callable[[], object]) -> None:
    def attempt() -> None:
        try:
            work()
        except Exception as error:  # the job is to be stopped all the same
            _log.warning("%s failed: %s.", what, getattr(error, "strerror", None) or repr(error))

    worker = threading.Thread(target=attempt, name="ccld-evidence", daemon=True)
    worker.start()
    worker.join(_PATIENCE_S)
    if worker.is_alive():
        _log.warning("gave up %s after %.0f s.", what, _PATIENCE_S)


def _gather(directory: Path, run: str) -> dict[str, str]:
    texts = {}
    with contextlib.closing(Rings(directory, run)) as rings:
        stacks = _take_stacks(rings.read(time.monotonic()))
        time.sleep(_BETWEEN_READS_S)
        # Oldest first, so that the rank of the latest attempt is the one that stays.
        for rank in sorted(rings.read(time.monotonic()), key=lambda rank: int(rank.header["opened_ns"])):
            if rank.identity is not None:
                lines = [*_describe(rank), "", "Stack:", *(f"  {line}" for line in stacks.get(rank, ["none"]))]
                texts[f"rank-{rank.identity.rank}.txt"] = "".join(plain(line) + "\n" for line in lines)
    return texts


def _take_stacks(ranks: list[Rank]) -> dict[Rank, list[str]]:
    stacks = {}

    def take(rank: Rank) -> None:
        try:
            stacks[rank] = _stacks.sample(rank.pid).lines()
        except _stacks.NoStack as error:
            stacks[rank] = [f"none, because {error}"]

    takers = [threading.Thread(target=take, args=[rank], daemon=True) for rank in ranks if rank.pid and not rank.dead]
    for taker in takers:
        taker.start()
    for taker in takers:
        taker.join()
    return stacks


def _describe(rank: Rank) -> Iterator[str]:
    state = wire.Liveness.Name(rank.liveness).removeprefix("LIVENESS_").lower()
    operations, steps = rank.header[["operations", "steps"]].tolist()
    yield f"Process {rank.pid} is {state}, after {operations} operations and {steps} optimizer steps."
    pending = rank.pending()
    for row in rank.communicators:
        number, calls = int(row["number"]), int(row["calls"])
        name = layout.text(row["name"]) or f"communicator {int(row['id']):016x}"
        yield ""
        yield f"{name}, as member {row['rank']} of {row['size']}: {calls} calls, {row['completed']} completed."
        for call in rank.last_calls(number, calls):
            yield f"  call {call.call}: {_spelled(call)}"
        for operation in (operation for operation in pending if operation.communicator == number):
            stage = "failed" if operation.flags & codes.FAILED else "running" if operation.started else "not started"
            yield f"  {stage}: {_spelled(operation)}" + (f" (call {operation.call})" if operation.call else "")


def _spelled(operation: wire.Operation) -> str:
    data = f", {operation.bytes:,} bytes of {dtype_name(operation.dtype)}" if operation.bytes else ""
    return function_name(operation.function) + data + (f", member {operation.peer}" if operation.peer >= 0 else "")
