"""Records runs side by side, each under its own analyzer, without keeping the cores busy."""

import contextlib
import functools
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

from support.faults.watch import Watch
from support.lab import Cluster
from support.slowdowns.catalogue import PLAIN_FACTOR, PROMPT_S
from support.slowdowns.recorder import RecordingLab
from support.slowdowns.recordings import save
from support.slowdowns.trial import Case, Trial
from support.slowdowns.truth import Truth

# A run lasts this much longer than the time limit for its fault.
MARGIN_S = 3
PLAIN_STRAGGLER_S = 14
# What the runs at one time may take together, by their own estimates.
MOST_CORES = 1.2

# Services take seconds of CPU to start.
_starting = threading.Lock()


@dataclass(frozen=True)
class Run:
    name: str
    cores: float
    perform: Callable[[RecordingLab, Cluster], tuple[Truth, Watch]]
    network: bool = False


def of_case(case: Case, seconds: float | None = None) -> Run:
    perform = functools.partial(_try, case, seconds or _seconds(case))
    return Run(str(case), _cores(case), perform, case.fault.network)


def _try(case: Case, seconds: float, lab: RecordingLab, cluster: Cluster) -> tuple[Truth, Watch]:
    trial = Trial(case, lab, cluster).run_for(seconds)
    return trial.truth, trial.watch


def _seconds(case: Case) -> float:
    fault = case.fault
    # With no optimizer to mark the steps, a straggler is named later.
    plain = case.job.layout.model != "flat" and fault.culprits and 1 + (fault.excess or 0) >= PLAIN_FACTOR
    return PLAIN_STRAGGLER_S if plain else (fault.limit_s or PROMPT_S) + MARGIN_S


def _cores(case: Case) -> float:
    """A rough fit to what such jobs and their services take."""
    job, fault = case.job, case.fault
    if fault.second_node:
        return MOST_CORES
    each_part = {"flat": 0.005, "ddp": 0.008, "grid": 0.01, "fsdp": 0.03}[job.layout.model]
    collecting = 0.25 * (fault.kind == "computation_slow/gc")
    return 0.05 + collecting + job.layout.size * (0.005 + each_part * job.parts + 0.03 * job.megabytes)


def record_all(runs: list[Run], folder: Path, at_once: int) -> bool:
    """Starts the first that fits, whenever one does. Returns whether all were recorded."""
    folder.mkdir(parents=True, exist_ok=True)
    waiting, running, outcomes = list(runs), {}, []
    with futures.ThreadPoolExecutor(at_once) as pool:
        while waiting or running:
            room = MOST_CORES - sum(run.cores for run in running.values())
            fitting = [run for run in waiting if run.cores <= room or not running]
            if fitting and len(running) < at_once:
                waiting.remove(fitting[0])
                running[pool.submit(_record, fitting[0], folder)] = fitting[0]
                continue
            for ended in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                run, error = running.pop(ended), ended.exception()
                outcomes.append(error is None)
                outcome = "".join(traceback.format_exception(error)) if error else ended.result()
                print(f"{len(outcomes)}/{len(runs)} {run.name}: {outcome}", file=sys.stderr, flush=True)
    return all(outcomes)


def _record(run: Run, folder: Path) -> str:
    path = folder / f"{run.name}.xz"
    with tempfile.TemporaryDirectory() as place, contextlib.closing(RecordingLab(Path(place))) as lab:
        with _starting:
            cluster = Cluster(lab)
        began = time.monotonic()
        recording = lab.recording(*run.perform(lab, cluster))
    save(recording, path)
    return f"{time.monotonic() - began:.0f} s, {path.stat().st_size / 1000:.0f} kB"
