"""Healthy jobs on real frameworks, side by side under one analyzer and one agent. None may get more than `info`.

Run it with: .venv-frameworks/bin/python benchmarks/healthy_frameworks.py

Ranks outnumber the cores, so a jittered sleep stands for their computation. It exits with 1 after any alarm.
"""

import argparse
import contextlib
import itertools
import math
import sys
import tempfile
import time
import urllib.parse
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from ccld.environment import with_probes
from support.frameworks.catalogue import JOBS
from support.frameworks.trial import PATIENCE_S, SETTLE_S
from support.lab import Analyzer, Cluster, Lab, Process, verdict

# Each job's steps are so many times longer than in its test, or all of them together would not fit in 2 cores.
SLOWER = 3
LOOK_EVERY_S = 1.0
PROGRESS_EVERY_S = 60.0


@dataclass
class Run:
    name: str
    folder: Path
    process: Process

    @property
    def is_starting(self) -> bool:
        return self.process.poll() is None and not (self.folder / "began").exists()

    def trained_s(self) -> float:
        """Return the time from its first step to its last, or to now. Imports and failed jobs do not count."""
        if self.process.poll() or not (began := self.folder / "began").exists():
            return 0.0
        ended = [digest.stat().st_mtime for digest in self.folder.glob("digest-*")]
        return min(ended, default=time.time()) - began.stat().st_mtime


class Tally:
    """Remembers each verdict that a diagnosis has had, since a warning may later become `info`."""

    def __init__(self, analyzer: Analyzer) -> None:
        self._analyzer = analyzer
        self.alarms: dict[tuple, dict] = {}
        self.advice: dict[tuple, dict] = {}

    def look(self) -> None:
        for diagnosis in self.listed("diagnoses"):
            key = diagnosis["id"], str(verdict(diagnosis))
            if diagnosis["severity"] == "info":
                self.advice[key] = diagnosis
            elif key not in self.alarms:
                self.alarms[key] = diagnosis
                print(f"{diagnosis['severity'].upper()} in {diagnosis['job']}: {verdict(diagnosis)}")
                print(diagnosis["summary"], *diagnosis["evidence"], sep="\n  ", flush=True)

    def listed(self, what: str) -> list[dict]:
        items, query = [], {}
        while True:
            page = self._analyzer.get(f"/v1/{what}?{urllib.parse.urlencode(query)}")
            items += page[what]
            if not page["next"]:
                return items
            query = {"cursor": page["next"]}


def start(lab: Lab, kind: str, name: str, seconds: float) -> Run:
    job, folder = JOBS[kind], lab.folder / name
    step_s = job.step_s * SLOWER
    watched = with_probes({"PYTHONPATH": lab.environment["PYTHONPATH"]})
    watched |= {"CCLD_JOB": name, "CCLD_RING_DIR": str(lab.rings)}
    steps = math.ceil(seconds / step_s / job.stretch)
    return Run(name, folder, job.start(lab, folder, STEPS=steps, STEP_S=step_s, **watched))


def run_all(lab: Lab, tally: Tally, kinds: list[str], seconds: float) -> list[Run]:
    """Start each job once the one before it trains, so that their imports do not starve the others."""
    runs: list[Run] = []
    began = told = time.monotonic()
    deadline = began + 2 * seconds + PATIENCE_S
    psutil.cpu_percent()
    while len(runs) < len(kinds) or any(run.process.poll() is None for run in runs):
        if len(runs) < len(kinds) and not any(run.is_starting for run in runs):
            kind = kinds[len(runs)]
            runs.append(start(lab, kind, f"{kind}-{len(runs)}", seconds))
        time.sleep(LOOK_EVERY_S)
        tally.look()
        if (now := time.monotonic()) - told > PROGRESS_EVERY_S:
            told, hours = now, sum(run.trained_s() for run in runs) / 3600
            machine = f"CPU {psutil.cpu_percent():.0f}% busy, {psutil.virtual_memory().used / 1e9:.1f} GB in use"
            print(f"{now - began:.0f} s: {len(runs)} jobs started, {hours:.2f} job-hours, {machine}", flush=True)
        if now > deadline:
            for run in runs:
                run.process.end()
            break
    time.sleep(SETTLE_S)
    tally.look()
    return runs


def print_results(runs: list[Run], tally: Tally) -> bool:
    """Print a row for each job and the totals, and return whether all was well."""
    attempts = tally.listed("jobs")
    names = {attempt["job"]: attempt["name"] for attempt in attempts}
    print("| Job | Minutes | Exit status | Operations | Above `info` | `info` |\n|---|---|---|---|---|---|")
    for run in runs:
        operations = sum(attempt["operations"] for attempt in attempts if attempt["name"] == run.name)
        alarms, advice = (
            counted([one for one in found.values() if names.get(one["job"]) == run.name])
            for found in (tally.alarms, tally.advice)
        )
        print(
            f"| {run.name} | {run.trained_s() / 60:.1f} | {run.process.poll()} | {operations} | {alarms} | {advice} |"
        )
    hours = sum(run.trained_s() for run in runs) / 3600
    print(f"{len(runs)} jobs trained for {hours:.2f} job-hours, and the analyzer saw {len(attempts)} jobs.")
    print(f"Above `info`: {counted(list(tally.alarms.values()))}. `info`: {counted(list(tally.advice.values()))}.")
    failed = [run for run in runs if run.process.poll() != 0]
    for run in failed:
        print(f"--- {run.name} failed\n{run.process.err[-3000:]}")
    each_once = sorted(str(attempt["name"]) for attempt in attempts) == sorted(run.name for run in runs)
    return each_once and not (tally.alarms or failed)


def counted(diagnoses: list[dict]) -> str:
    counts = Counter(verdict(diagnosis)[0] for diagnosis in diagnoses)
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job-hours", type=float, default=2.0, help="the least time that the jobs train, in all")
    parser.add_argument("--jobs", type=int, default=14, help="how many run side by side; the kinds go round")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), metavar="KIND", help=", ".join(JOBS))
    options = parser.parse_args()
    for kind in options.only:
        if reason := JOBS[kind].unavailable():
            parser.error(reason)
    # The kinds that start fastest come last in the catalogue, and it is they that run twice.
    extra = itertools.islice(itertools.cycle(options.only[::-1]), max(options.jobs - len(options.only), 0))
    kinds = [*options.only[: options.jobs], *extra]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "lab")).mkdir()
        with contextlib.closing(Lab(folder)) as lab:
            tally = Tally(Cluster(lab).analyzer)
            runs = run_all(lab, tally, kinds, options.job_hours * 3600 / len(kinds))
            return 0 if print_results(runs, tally) and len(runs) == len(kinds) else 1


if __name__ == "__main__":
    sys.exit(main())
