"""`ccld diagnose` against PyTorch's `torchfrtrace`, on the same made-up dumps of a job in which one rank stalled.

Run it on an idle machine: .venv/bin/python benchmarks/diagnose.py
benchmarks/large_log.py does the same for a log of 1 GB.
"""

import argparse
import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from support.postmortem.dumps import Recorders

SPEED_TARGET, MEMORY_TARGET = 5, 3


class Run(NamedTuple):
    seconds: float
    cpu_s: float
    megabytes: float
    output: str


def write_dumps(folder, ranks, entries, culprit):
    """One group, no stacks. A rank at a time, since each dump is the same but for the culprit's."""
    for late in (False, True):
        job = Recorders(ranks)
        for step in range(entries - late):
            job.call([0], size=1024 << step % 8, stuck=step == entries - 1)
        data = pickle.dumps(job.document(0, keep=entries), 2)
        for rank in [culprit] if late else range(ranks):
            (folder / f"trace_{rank}").write_bytes(data)


def measure(*command):
    """Memory is the peak of the process, or of the sum of it and its children, which counts shared pages twice."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=out, stderr=err)
        watched = psutil.Process(process.pid)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (watched, *watched.children())))
            time.sleep(0.05)
        seconds, usage, process.returncode = time.perf_counter() - began, ended[2], ended[1]
        out.seek(0)
        err.seek(0)
        megabytes = max(peak, usage.ru_maxrss * 1024) / 1e6
        return Run(seconds, usage.ru_utime + usage.ru_stime, megabytes, out.read() or err.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--entries", type=int, default=2000)
    options = parser.parse_args()
    culprit, programs = options.ranks * 5 // 8, Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(Path(folder), options.ranks, options.entries, culprit)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        ours = measure(programs / "ccld", "diagnose", "--json", folder)
        theirs = measure(programs / "torchfrtrace", "--prefix", "trace_", folder)
    named = [rank["rank"] for diagnosis in json.loads(ours.output)["diagnoses"] for rank in diagnosis["culprits"]]
    print(f"Made-up dumps: {options.ranks} ranks of {options.entries:,} entries, {size / 1e6:.0f} MB.")
    print("| Program | Time | CPU | Memory | Names the culprit |")
    for name, run, right in (
        ("ccld diagnose", ours, named == [culprit]),
        ("torchfrtrace", theirs, f"{{{culprit}}}" in theirs.output),
    ):
        cells = f"{run.seconds:.1f} s | {run.cpu_s:.1f} s | {run.megabytes:,.0f} MB | {'yes' if right else 'no'}"
        print(f"| `{name}` | {cells} |")
    faster, smaller = theirs.seconds / ours.seconds, theirs.megabytes / ours.megabytes
    print(f"{faster:.1f} times as fast (target {SPEED_TARGET}), in 1/{smaller:.1f} of the memory (1/{MEMORY_TARGET}).")
    sys.exit(not (named == [culprit] and faster >= SPEED_TARGET and smaller >= MEMORY_TARGET))


if __name__ == "__main__":
    main()
