"""Runs three wasteful jobs under `ccld run`, applies the first fix of each one's report, and measures the gain.

Each runs on 2 ranks that really compute, and on 4 whose passes are paced by sleeps, since they outnumber the cores.
Run it with: .venv/bin/python benchmarks/fixes.py
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from lab import Lab, torchrun

JOB = Path(__file__).with_name("wasteful_job.py")
# For about half a minute of each.
STEPS = {"straggler": 200, "tiny": 70, "uneven": 130}
WAYS = {"computing": (2, []), "paced": (4, ["--paced"])}
_LONGEST_S = 600


class Run(NamedTuple):
    report: dict
    ends: np.ndarray  # of each step, on rank 0
    computed_s: np.ndarray  # in each step, as the mean of the ranks' own stopwatches

    @property
    def seconds(self) -> float:
        """Of the whole epoch. The first step, which makes connections and profiles, is counted as a usual one."""
        return (self.ends[-1] - self.ends[0]) * len(self.ends) / (len(self.ends) - 1)


def run(waste: str, way: str, seed: int, fix: dict | None = None) -> Run:
    size, options = WAYS[way]
    options = [waste, "--steps", STEPS[waste], "--seed", seed, *options, *(["--fix", json.dumps(fix)] if fix else [])]
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(Path(folder))) as lab:
        report = lab.folder / "report.json"
        job = lab.ccld("run", "--report", report, "--", *torchrun(size, JOB, *options))
        assert job.wait(_LONGEST_S) == 0, lab.logs()
        logs = np.array([json.loads((lab.folder / f"steps-{rank}.json").read_text()) for rank in range(size)])
        return Run(json.loads(report.read_text())["time"], logs[0, :, 0], logs[..., 1].mean(axis=0))


def trial(waste: str, way: str, seed: int) -> str:
    before = run(waste, way, seed)
    report, fix = before.report, before.report["fixes"][0]
    gain = 1 - run(waste, way, seed, fix).seconds / before.seconds
    # The report is of the last whole steps, and the job's last is not whole until another begins.
    steps = min(report["steps"], len(before.ends) - 2)
    step_s, computed_s = (before.ends[-2] - before.ends[-2 - steps]) / steps, before.computed_s[-1 - steps : -1].mean()
    parts = report["step_parts"]
    cells = (
        *(waste, way, seed, fix["fix"], f"{fix['gain']:.1%}", f"{gain:.1%}", f"{gain / fix['gain'] - 1:+.0%}"),
        " + ".join(f"{1000 * seconds:.1f}" for seconds in parts.values()),
        *(f"{1000 * step_s:.1f}", f"{sum(parts.values()) / step_s - 1:+.1%}", f"{1000 * computed_s:.1f}"),
    )
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wastes", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    print(
        "| Job | Ranks | Seed | First fix | Predicted | Measured | Off by | Parts, ms | Step by its own clock, ms | "
        "Off by | Its passes, ms |\n" + "|---" * 11 + "|"
    )
    for seed in options.seeds:
        for waste in options.wastes:
            for way in options.ways:
                print(trial(waste, way, seed), flush=True)


if __name__ == "__main__":
    main()
