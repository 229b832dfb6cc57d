"""Seconds from a fault's onset to its verdict, on real processes, and how often a healthy job is spoken of.

Run it on an idle machine: .venv/bin/python benchmarks/time_to_verdict.py
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from support import nccl_rig
from support.lab import TRAIN, Lab, torchrun, verdict, wait_for

RANKS = 4
EXPECTED = {"slow": "computation_slow/straggler", "stall": "not_entered/stalled"}
NCCL_JOB = """
for step in range(10**6):
    faulty = rank == {culprit} and step >= 40
    if faulty and step == 40:
        print(f"fault begins at {{time.time()}}", flush=True)
    if faulty and {fault!r} == "stall":
        time.sleep(3600)
    comm.occupy_stream(0.1 if faulty else 0.05)
    comm.all_reduce([1.0] * 1024)
"""


def on_gloo(lab: Lab, fault: str, culprit: int) -> tuple[float, list[dict]]:
    report = lab.folder / "report.json"
    job = lab.ccld("run", "--report", report, "--", *torchrun(RANKS, TRAIN, "--steps", 10**6, f"--{fault}", culprit))
    onset = float(job.until(r"fault begins at (\S+)\n")[1])
    job.until("Do: ")
    return time.time() - onset, json.loads(report.read_text())["diagnoses"]


def on_nccl(lab: Lab, fault: str, culprit: int) -> tuple[float, list[dict]]:
    analyzer = lab.analyzer()
    lab.agent(analyzer)
    body = NCCL_JOB.format(fault=fault, culprit=culprit)
    job = lab.nccl_job(nccl_rig.build(lab.folder / "rig"), RANKS, body, CCLD_DETAIL="links")
    onset = float(job[culprit].until(r"fault begins at (\S+)\n")[1])
    diagnoses = wait_for(analyzer.diagnoses, lab.logs)
    return time.time() - onset, diagnoses


def healthy(lab: Lab, pace: float, seconds: float) -> tuple[int, int]:
    report = lab.folder / "report.json"
    job = lab.ccld("run", "--report", report, "--", *torchrun(RANKS, TRAIN, "--steps", 10**9, "--pace", pace))
    job.until("step 0 ")
    time.sleep(seconds)
    job.terminate()
    job.wait()
    found = json.loads(report.read_text())
    return found["operations"], len(found["diagnoses"])


def in_lab(trial, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            return trial(lab, *arguments)
        finally:
            lab.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8, help="for each row; the culprit goes round the ranks")
    parser.add_argument("--healthy-seconds", type=float, default=120)
    options = parser.parse_args()
    print("path     fault  right  median  slowest")
    for trial in (on_gloo, on_nccl):
        for fault, kind in EXPECTED.items():
            runs = [(run % RANKS, *in_lab(trial, fault, run % RANKS)) for run in range(options.runs)]
            right = sum([verdict(d) for d in found] == [(kind, [culprit], [])] for culprit, _, found in runs)
            times = [seconds for _, seconds, _ in runs]
            figures = f"{right}/{len(runs)}    {statistics.median(times):.1f} s   {max(times):.1f} s"
            print(f"{trial.__name__}  {fault:5}  {figures}", flush=True)
    for pace in (0.05, 0):
        operations, diagnoses = in_lab(healthy, pace, options.healthy_seconds)
        print(f"healthy, pace {pace} s: {diagnoses} diagnoses in {operations:,} operations", flush=True)


if __name__ == "__main__":
    main()
