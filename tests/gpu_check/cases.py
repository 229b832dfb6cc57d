"""The cases. Each runs its jobs from job.py or trainer_job.py, and yields a row for each thing that it checks."""

import contextlib
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from installation import CCLD
from runs import Bench, Diagnosis, OutOfTime, Run

# Over seconds, a GPU's clock and the host's differ only by how far the host runs ahead.
_CLOCKS_DIFFER_BY = 0.1
_LEVELS = ("no probe", "off", "calls", "kernels", "links")
# A GPU's kernels for attention round differently under each mask and shape.
_GRADIENT_ERROR = 1e-4
_PLANNED_TIME_ERROR = 0.25
_GPU_ROUNDS, _CPU_ROUNDS = 3, 2


class Row(NamedTuple):
    check: str
    result: str
    seen: str


class _Ring(NamedTuple):
    communicators: Any
    finished: Any
    links: Any


def _row(check: str, passed: object, seen: object) -> Row:
    return Row(check, "passed" if passed else "FAILED", str(seen))


def _skipped(check: str) -> Row:
    return Row(check, "skipped", "only a GPU can show this")


def _ends(run: Run, check: str = "it ends cleanly") -> Row:
    return _row(check, run.status == 0, run.ending())


def _ranks(diagnosis: Diagnosis, side: str) -> list[int]:
    return [named["rank"] for named in diagnosis[side]]


def _verdicts(run: Run) -> str:
    return "; ".join(
        f"{each['class']}/{each['cause']}, culprits {_ranks(each, 'culprits')}, suspects {_ranks(each, 'suspects')}"
        for each in run.report["diagnoses"]
    )


def _no_diagnosis(run: Run) -> Row:
    ranks, operations = run.report.get("ranks_seen"), run.report.get("operations")
    seen = _verdicts(run) or f"none, with {ranks} ranks and {operations} operations seen"
    return _row("no diagnosis", ranks == 2 and operations and not run.report["diagnoses"], seen)


def _convicts(verdict: str, rank: int) -> Callable[[Diagnosis], bool]:
    return lambda each: f"{each['class']}/{each['cause']}" == verdict and _ranks(each, "culprits") == [rank]


def _only_diagnosis(check: str, run: Run, is_right: Callable[[Diagnosis], bool]) -> Row:
    diagnoses = run.report["diagnoses"]
    return _row(check, len(diagnoses) == 1 and is_right(diagnoses[0]), _verdicts(run) or f"none; {run.ending()}")


def _counted_once(run: Run) -> Row:
    counted, made = run.report["operations"], sum(result["operations"] for result in run.results)
    dropped = run.report["dropped_records"]
    seen = f"{counted}, and PyTorch made {made}; {dropped} records dropped"
    return _row("operations are counted once", counted == made > 0 and not dropped, seen)


def _rings(run: Run) -> list[_Ring]:
    """As they were before the ranks destroyed their groups."""
    from ccld_probe.agent._ring import Ring
    from ccld_probe.agent._ring_format import RECORD_FINISH

    rings = []
    for path in run.folder.glob("*.ring"):
        with contextlib.closing(Ring(path)) as ring:
            header = ring.header()
            records = ring.new_records(header, last_time=True)
            rings.append(_Ring(ring.communicators(header), records[records["kind"] == RECORD_FINISH], ring.links()))
    assert len(rings) == 2, f"{len(rings)} rings in logs/{run.folder.name}"
    return rings


def _timing(rings: list[_Ring], operations: int, *, on_gpu: bool) -> Row:
    from ccld_probe.agent._ring_format import UNTIMED

    check = f"timing is trusted, and on the {'GPU' if on_gpu else 'host'}'s clock"
    timed = [ring.finished[ring.finished["flags"] & UNTIMED == 0] for ring in rings]
    seen = f"{sum(map(len, timed))} of {operations} operations"
    clocks = {int(clock) for ring in rings for clock in ring.communicators["clock"]}
    if sum(map(len, timed)) != operations or clocks != {int(on_gpu)}:
        return _row(check, False, f"{seen}, on clocks {clocks}")
    records = timed[0][len(timed[0]) // 4 :]  # past the first connections
    by_clock, by_host = (
        int(records[field].max() - records[field].min()) / 1e9 for field in ("start_ns", "submitted_ns")
    )
    usual_ms = statistics.median((records["end_ns"] - records["start_ns"]).tolist()) / 1e6
    seen += f", median {usual_ms:.2f} ms; {by_clock:.2f} s went by in the host's {by_host:.2f} s"
    return _row(check, usual_ms > 0 and abs(by_clock / by_host - 1) < _CLOCKS_DIFFER_BY, seen)


def _links(rings: list[_Ring], gradient_bytes: int) -> Row:
    sent, received = (
        [int(ring.links["bytes"][ring.links["route"] >> 31 == direction].sum()) for ring in rings]
        for direction in (0, 1)
    )
    unfinished = sum(int((ring.links["done"] != ring.links["expected"]).sum()) for ring in rings)
    seen = (
        f"bytes sent {sent} and received {received}, for {gradient_bytes} of gradients; {unfinished} links unfinished"
    )
    return _row("link counters add up", sent == received[::-1] and min(sent) >= gradient_bytes and not unfinished, seen)


def _split(run: Run) -> Row:
    spent = run.report.get("time") or {}
    rates = [row["bus_bytes_per_second"] or 0 for row in spent.get("bandwidths", ())]
    seen = (
        f"steps of {spent.get('step_seconds')} s: {spent.get('shares')}; up to {max(rates, default=0) / 1e9:.3g} GB/s"
    )
    return _row("its time is split", spent.get("step_seconds") and spent["shares"]["computation"] and any(rates), seen)


def healthy(bench: Bench) -> Iterator[Row]:
    bare = bench.run("healthy", "healthy-bare", probed=False)
    yield _ends(bare, "it runs without the probe")
    run = bench.run("healthy", "healthy")
    yield _ends(run)
    yield _no_diagnosis(run)
    if len(run.results) < 2:
        return
    losses, bare_losses = ([result["losses"] for result in each.results] for each in (run, bare))
    seen = f"{len(losses[0])} steps, from {losses[0][0]:.6f} to {losses[0][-1]:.6f}"
    yield _row("losses are those without the probe, bit for bit", losses == bare_losses, seen)
    yield _counted_once(run)
    yield _split(run)
    rings, on_gpu = _rings(run), bool(bench.machine.gpu)
    names = [sorted(name.partition(b"\0")[0].decode() for name in ring.communicators["name"]) for ring in rings]
    yield _row("groups have PyTorch's names", names == [["default_pg", "metrics"]] * 2, names)
    yield _timing(rings, sum(result["operations"] for result in run.results), on_gpu=on_gpu)
    yield _links(rings, run.results[0]["gradient_bytes"]) if on_gpu else _skipped("link counters add up")


def stalled(bench: Bench) -> Iterator[Row]:
    is_right = _convicts("not_entered/stalled", 1)
    run = bench.run("stalled", "stalled", awaited=is_right)
    yield _only_diagnosis("rank 1 is the culprit", run, is_right)
    yield _ends(run)
    for diagnosis in list(filter(is_right, run.report["diagnoses"]))[:1]:
        seen = [diagnosis[field] for field in ("waiting", "communicator", "resolution")]
        yield _row("rank 0 waits in the world's group, and recovers", seen == [[0], "default_pg", "recovered"], seen)
        check, expected = "NVML names the culprit's GPU", bench.machine.gpu
        named = {field: diagnosis["culprits"][0][field] for field in expected}
        hint = "" if named == expected else f", not {expected}; outside the host's pid namespace it names none"
        yield _row(check, named == expected, f"{named}{hint}") if expected else _skipped(check)


def mismatched(bench: Bench) -> Iterator[Row]:
    is_right = _convicts("inconsistent/op_mismatch", 2)
    run = bench.run("mismatched", "mismatched", ranks=3, awaited=is_right, endless=True)
    yield _only_diagnosis("rank 2 of 3 is the culprit", run, is_right)


def late(bench: Bench) -> Iterator[Row]:
    is_right = _convicts("computation_slow/straggler", 1)
    yield _only_diagnosis("rank 1 is the culprit", bench.run("late", "late", awaited=is_right, endless=True), is_right)


def all_to_all(bench: Bench) -> Iterator[Row]:
    run = bench.run("all_to_all", "all-to-all")
    yield _ends(run, "with a broadcast after it, the numbers are right and destroy returns")
    yield _no_diagnosis(run)


def graph(bench: Bench) -> Iterator[Row]:
    run = bench.run("graph", "graph")
    if not bench.machine.gpu:
        yield _skipped("a CUDA graph is captured and replayed")
    yield _ends(run, "the numbers are right and destroy returns")
    yield _no_diagnosis(run)


def fallback(bench: Bench) -> Iterator[Row]:
    def is_right(each: Diagnosis) -> bool:
        return each["class"] == "not_entered" and _ranks(each, "culprits") + _ranks(each, "suspects") == [1]

    run = bench.run("stalled", "fallback", awaited=is_right, NCCL_PROFILER_PLUGIN="none")
    warned = "NCCL_PROFILER_PLUGIN" in (run.folder / "run.log").read_text(errors="replace")
    yield _row("ccld says what it cannot see", warned, "a warning" if warned else "no warning")
    yield _only_diagnosis("the hook alone names stalled rank 1", run, is_right)
    yield _ends(run)
    yield _counted_once(run)


def trainer(bench: Bench) -> Iterator[Row]:
    run = bench.run("alone", "trainer-alone", program="trainer_job.py", ranks=1, probed=False)
    yield _ends(run, "one rank trains under a memory limit")
    for result in run.results:
        steps = sorted(result["steps"], key=lambda step: step["tokens"])
        layers, peaks, errors = ([step[name] for step in steps] for name in ("recomputed", "peak", "error"))
        yield _row("profiling leaves weights and random state alone", result["untouched"], "bit for bit")
        yield _row("longer samples recompute more layers", 0 == layers[0] < layers[1] < layers[2], layers)
        seen = ", ".join(f"{peak / result['room']:.0%}" for peak in peaks) + " of the room"
        yield _row("passes stay within the limit, and use it", result["room"] / 2 < max(peaks) <= result["room"], seen)
        yield _row("gradients are those without recomputation", max(errors) < _GRADIENT_ERROR, f"{max(errors):.1e}")
        off = [step["seconds"] / step["planned_s"] - 1 for step in steps]
        seen = ", ".join(f"{error:+.0%}" for error in off)
        yield _row("passes take the planned time", max(map(abs, off)) < _PLANNED_TIME_ERROR, seen)
    run = bench.run("shared", "trainer-shared", program="trainer_job.py", probed=False)
    yield _ends(run, "two ranks share long samples")
    for how, error in run.results[0].items() if run.results else ():
        yield _row(f"{how}: gradients are those of one process", error < _GRADIENT_ERROR, f"{error:.1e}")


def check(bench: Bench) -> Iterator[Row]:
    if bench.is_late():
        raise OutOfTime
    command = [*CCLD, "check", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=bench.deadline - time.monotonic())
    (bench.logs / "check.log").write_text(done.stdout + done.stderr)
    report = json.loads(done.stdout)
    found = {each["name"]: each for each in report["checks"]}
    for name in ("pytorch", "plugin", *(("nccl", "gpus") if bench.machine.gpu else ())):
        yield _row(f"`ccld check` passes {name}", found[name]["status"] == "ok", found[name]["seen"])
    launch = report["launch"] or {"device": ""}
    on_gpu = launch["device"].startswith("cuda") and launch["sequential_us"] < launch["synchronized_us"]
    claim = "a launch on the GPU costs more with its own synchronization"
    yield _row(claim, on_gpu, found["launch"]["seen"]) if bench.machine.gpu else _skipped(claim)


def step_time(bench: Bench) -> Iterator[Row]:
    rounds: list[dict[str, float]] = []
    try:
        for number in range(_GPU_ROUNDS if bench.machine.gpu else _CPU_ROUNDS):
            times = {}
            for level in _LEVELS[:: -1 if number % 2 else 1]:  # back and forth, so that drift favours no level
                settings = {} if level == "no probe" else {"CCLD_DETAIL": level}
                run = bench.run("timed", f"step-time-{number}-{level.split()[0]}", probed=bool(settings), **settings)
                if run.status is None and bench.is_late() and rounds:
                    raise OutOfTime
                if run.status != 0:
                    yield _ends(run, f"{level}: it ends cleanly")
                    return
                times[level] = 1e3 * statistics.mean(result["step_s"] for result in run.results)
            rounds.append(times)
    except OutOfTime:
        if not rounds:
            raise
    for level in _LEVELS:
        seen = f"median step of each run: {', '.join(f'{times[level]:.2f}' for times in rounds)} ms"
        if level == "no probe":
            how = "time-slice one GPU and talk over loopback" if bench.machine.gpu else "run on the CPU"
            yield Row(level, "measured", f"{seen}. Two ranks {how}, so this is no real job's overhead")
        else:
            change = statistics.median(times[level] / times["no probe"] - 1 for times in rounds)
            yield Row(f"CCLD_DETAIL={level}", "measured", f"{seen}; {change:+.1%}")


CASES = {
    case.__name__.replace("_", "-"): case
    for case in (healthy, stalled, mismatched, late, all_to_all, graph, fallback, trainer, check, step_time)
}
