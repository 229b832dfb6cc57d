"""Real DCP jobs under `ccld run`, healthy and with one rank 20% slower: alarms, names and seconds to the verdict.

Ranks outnumber cores, so their passes are paced by sleeps. Run it with: .venv/bin/python benchmarks/dcp_watched.py
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from support.faults.watch import Watch, ranks
from support.lab import Lab, torchrun, verdict
from support.paths import SCRIPTS

LATE_ONSET_STEP = 30


class Trial(NamedTuple):
    size: int
    seed: int
    slow: int | None

    @property
    def options(self) -> list[object]:
        """The seeds go round the wrappers, sequence parallelism, and a fault from the start or from later on."""
        turn = self.seed + self.size
        options = ["--seed", self.seed, "--wrapper", ("ddp", "fsdp")[turn % 2]]
        options += ["--max-parallel-size", 1] * (self.seed % 3 == 2)
        options += ["--at", LATE_ONSET_STEP] * (turn // 2 % 2) * (self.slow is not None)
        return options + ["--slow", self.slow] * (self.slow is not None)


class Outcome(NamedTuple):
    diagnoses: int
    innocents: int  # ranks that were culprits or suspects at any moment
    seconds: float | None  # from the first slow step of training to the right verdict
    early: bool  # that came without plans, while the model was profiled


def run(trial: Trial, seconds: float) -> Outcome:
    right = "computation_slow/straggler", [trial.slow], []

    def is_right(diagnoses: list[dict]) -> bool:
        return right in map(verdict, diagnoses)

    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(Path(folder))) as lab:
        report = lab.folder / "report.json"
        job = lab.ccld("run", "--report", report, "--", *torchrun(trial.size, SCRIPTS / "dcp_paced.py", *trial.options))
        onset = float(job.until(r"begins at (\S+)\n")[1])
        watch = Watch(lambda: json.loads(report.read_text())["diagnoses"] if report.exists() else [])
        took_s = time.time() - onset if watch.until(is_right, seconds) else None
        assert job.poll() is None, lab.logs()
    named = {*ranks(watch.ever, "culprits"), *ranks(watch.ever, "suspects")}
    early = took_s is not None and not any("planned" in one["summary"] for one in watch.latest)
    print(f"{trial.size} ranks", *trial.options, "\n ", str(watch).replace("\n", "\n  "), file=sys.stderr)
    return Outcome(len(watch.latest), len(named - {trial.slow}), took_s, early)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=90, help="of training, unless the slow rank is named first")
    parser.add_argument("--at-once", type=int, default=1, help="jobs that run side by side")
    options = parser.parse_args()
    print("ranks  job      runs  diagnoses  right  early  innocents  median  slowest")
    for size, faulty in itertools.product((2, 3, 4), (False, True)):
        trials = [Trial(size, seed, seed % size if faulty else None) for seed in range(options.seeds)]
        with ThreadPoolExecutor(options.at_once) as pool:
            outcomes = list(pool.map(run, trials, itertools.repeat(options.seconds)))
        diagnoses, innocents, _, early = zip(*outcomes, strict=True)
        times = [one.seconds for one in outcomes if one.seconds is not None and not one.early]
        counts = f"{len(trials):4}  {sum(diagnoses):9}  {len(times) + sum(early):5}  {sum(early):5}  {sum(innocents):9}"
        waits = f"{statistics.median(times):4.0f} s  {max(times):5.0f} s" if times else ""
        print(f"{size:5}  {'slower' if faulty else 'healthy':7}  {counts}  {waits}", flush=True)


if __name__ == "__main__":
    main()
