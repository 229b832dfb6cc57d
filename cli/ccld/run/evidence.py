"""What `--on-hang stop` saves before it ends the job: the report, and each local rank's stack and last calls."""

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from ccld_analyzer.schema.report import Report
from ccld_analyzer.schema.verdicts import Severity
from ccld_analyzer.state.operations import dtype_name, function_name
from ccld_probe.agent.inspection import stacks as _stacks
from ccld_probe.agent.inspection.awaited import Search
from ccld_probe.agent.inspection.starters import Starters
from ccld_probe.agent.ranks.rank import Rank
from ccld_probe.agent.ranks.rings import Rings
from ccld_probe.agent.ring import layout
from ccld_proto import codes
from ccld_proto.v1 import telemetry_pb2 as wire

from ..files import replace_file
from ..output.messages import plain
from .report_file import as_json

_log = logging.getLogger("ccld")
# The limit for collecting, and again for saving. The job is stopped even if this fails: the disk may be why it hangs.
_TIMEOUT_S = 10.0
# Two reads this far apart show whether a rank is still making calls.
_BETWEEN_READS_S = 0.5


class Evidence:
    """The report and the state of this node's ranks, collected in memory when the object is created.

    Scripts take the saved folder as proof that ccld stopped the job, so call `save` only when stopping it.
    """

    def __init__(self, report: Report, beside: Path, rings: Path, run: str) -> None:
        # The folder's name is the same on every node, but differs if a rerun hangs at the same operation.
        cause = next((one for one in report.diagnoses if one.severity == Severity.CRITICAL), None)
        found_at, name = (cause.detected_at, cause.id) if cause else (datetime.now(UTC), "")
        self._folder = beside / f"ccld-evidence-{found_at:%Y%m%dT%H%M%SZ}-{''.join(filter(str.isalnum, name))}"
        self._texts = {"report.json": as_json(report)}
        _try_with_timeout("reading the ranks", lambda: self._texts.update(_gather(rings, run)))

    def save(self) -> None:
        _try_with_timeout(f"saving the evidence in {self._folder}", self._write)

    def discard(self) -> None:
        _try_with_timeout(f"removing {self._folder}", lambda: shutil.rmtree(self._folder, ignore_errors=True))

    def _write(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)  # every node's `ccld run` adds its own ranks
        for name, text in list(self._texts.items()):
            replace_file(self._folder / name, text.encode())
        _log.warning("the report, and each rank's stack and last calls, are in %s.", self._folder)


def _try_with_timeout(what: str, work: Callable[[], object]) -> None:
    def attempt() -> None:
        try:
            work()
        except Exception as error:  # the job must be stopped anyway
            _log.warning("%s failed: %s.", what, getattr(error, "strerror", None) or repr(error))

    worker = threading.Thread(target=attempt, name="ccld-evidence", daemon=True)
    worker.start()
    worker.join(_TIMEOUT_S)
    if worker.is_alive():
        _log.warning("gave up %s after %.0f s.", what, _TIMEOUT_S)


def _gather(directory: Path, run: str) -> dict[str, str]:
    texts = {}
    with contextlib.closing(Rings(directory, run)) as rings:
        stacks = _take_stacks(rings.read(time.monotonic()))
        time.sleep(_BETWEEN_READS_S)
        # Oldest first, so that a rank of the latest attempt overwrites the same rank of an earlier one.
        for rank in sorted(rings.read(time.monotonic()), key=lambda rank: int(rank.header["opened_ns"])):
            if rank.identity is not None:
                lines = [*_describe(rank), "", "Stack:", *(f"  {line}" for line in stacks.get(rank, ["none"]))]
                texts[f"rank-{rank.identity.rank}.txt"] = "".join(plain(line) + "\n" for line in lines)
    return texts or _gather_starters(directory, run)


def _gather_starters(directory: Path, run: str) -> dict[str, str]:
    """Describe the ranks of a job that has no ring yet."""

    def describe(starter: wire.Identity) -> tuple[str, str]:
        lines = [f"Process {starter.pid} has not called init_process_group.", "", "Stack:"]
        lines += (f"  {line}" for line in _stack_of(starter.pid))
        return f"rank-{starter.rank}.txt", "".join(plain(line) + "\n" for line in lines)

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(describe, Starters(directory, run).search()))


def _stack_of(pid: int) -> list[str]:
    try:
        return _stacks.sample(pid).lines()
    except _stacks.NoStack as error:
        return [f"none, because {error}"]


def _take_stacks(ranks: list[Rank]) -> dict[Rank, list[str]]:
    def take(rank: Rank) -> list[str]:
        try:
            sample = _stacks.sample(rank.pid, rank.writer, rank.thread.tid, rank.thread.ident)
        except _stacks.NoStack as error:
            return [f"none, because {error}"]
        return sample.lines(Search(rank.writer, lambda: [one.pid for one in alive]).follow(sample, rank.thread.tid))

    alive = [rank for rank in ranks if rank.pid and not rank.dead]
    with ThreadPoolExecutor(len(alive) or 1) as pool:
        return dict(zip(alive, pool.map(take, alive), strict=True))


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
            yield f"  call {call.call}: {_describe_operation(call)}"
        for operation in (operation for operation in pending if operation.communicator == number):
            stage = "failed" if operation.flags & codes.FAILED else "running" if operation.started else "not started"
            number_of_call = f" (call {operation.call})" if operation.call else ""
            yield f"  {stage}: {_describe_operation(operation)}{number_of_call}"


def _describe_operation(operation: wire.Operation) -> str:
    data = f", {operation.bytes:,} bytes of {dtype_name(operation.dtype)}" if operation.bytes else ""
    return function_name(operation.function) + data + (f", member {operation.peer}" if operation.peer >= 0 else "")
