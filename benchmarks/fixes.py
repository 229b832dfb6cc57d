"""Runs three wasteful jobs under `ccld run`, applies the first fix of each one's report, and measures the gain.

The uneven one has three forms, since what DCP's own work costs depends on the step's length and its samples.
Each runs on 2 ranks that really compute, and on 4 whose passes are paced by sleeps, since they outnumber the cores.
Run it with: .venv/bin/python benchmarks/fixes.py
"""

import argparse
import contextlib
import json
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np

from support.lab import Lab, torchrun

JOB = Path(__file__).with_name("wasteful_job.py")
WAYS = {"computing": (2, []), "paced": (4, ["--paced"])}
# The job's options, and its steps in each way: about the half minute that a report covers.
JOBS = {
    "straggler": (["straggler"], {"computing": 170, "paced": 140}),
    "tiny": (["tiny"], {"computing": 55, "paced": 18}),
    "uneven": (["uneven"], {"computing": 90, "paced": 85}),
    "uneven-large": (["uneven", "--large"], {"computing": 22, "paced": 22}),
    "uneven-buckets": (["uneven", "--buckets"], {"computing": 28, "paced": 26}),
}
_LONGEST_S = 600
_ESTIMATE_WITHIN = 0.2  # of the estimate
_NOISE = 0.02  # of step time; the report omits a smaller gain for the same reason


def run(waste: str, way: str, seed: int, fix: dict | None = None) -> tuple[dict, dict[str, np.ndarray]]:
    """ccld's report; and for each step of each epoch, its seconds and those of its passes, by the ranks' own clocks."""
    (size, pacing), (options, steps) = WAYS[way], JOBS[waste]
    options = [*options, *pacing, "--steps", steps[way], "--seed", seed, *(["--fix", json.dumps(fix)] if fix else [])]
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(Path(folder))) as lab:
        report = lab.folder / "report.json"
        job = lab.ccld("run", "--report", report, "--", *torchrun(size, JOB, *options))
        assert job.wait(_LONGEST_S) == 0, lab.logs()
        logs = [json.loads((lab.folder / f"steps-{rank}.json").read_text()) for rank in range(size)]
        return json.loads(report.read_text()), {name: np.mean([log[name] for log in logs], axis=0) for name in logs[0]}


def trial(waste: str, way: str, seed: int) -> str:
    report, alone = run(waste, way, seed)
    fix, parts = report["time"]["fixes"][0], report["time"]["step_parts"]
    # Both take steps in turn in one job, since a shared machine's speed drifts from one run to the next.
    seconds = {name: steps[:, 0].sum() for name, steps in run(waste, way, seed, fix)[1].items()}
    gain = 1 - seconds["fixed"] / seconds["as_it_is"]
    # The report is of the last whole steps, and the job's last is not whole until another begins.
    step_s, computed_s = alone["as_it_is"][-1 - report["time"]["steps"] : -1].mean(axis=0)
    cells = (
        *(waste, way, seed, fix["fix"], f"{'up to' if fix['upper_bound'] else 'about'} {fix['gain']:.1%}"),
        *(f"{gain:.1%}", f"{gain / fix['gain']:.0%}", "met" if meets_target(fix, gain) else "MISSED"),
        " + ".join(f"{1000 * seconds:.1f}" for seconds in parts.values()),
        *(f"{1000 * step_s:.1f}", f"{sum(parts.values()) / step_s - 1:+.1%}", f"{1000 * computed_s:.1f}"),
        told_after(report),
    )
    return "| " + " | ".join(map(str, cells)) + " |"


def meets_target(fix: dict, gain: float) -> bool:
    """Judge a measured gain. A bound must hold, for a fix that helps. An estimate must be close."""
    if fix["upper_bound"]:
        return 0 < gain <= fix["gain"] + _NOISE
    return abs(gain / fix["gain"] - 1) <= _ESTIMATE_WITHIN


def told_after(report: dict) -> str:
    """From the start of the job's processes, to the second."""
    began = datetime.fromisoformat(report["started_at"])
    return ", ".join(
        f"{one['cause']} {(datetime.fromisoformat(one['detected_at']) - began).seconds} s"
        for one in report["diagnoses"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wastes", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    print(
        "| Job | Ranks | Seed | First fix | Reported | Measured | Reached | Target | Parts, ms | "
        "Step by its own clock, ms | Off by | Its passes, ms | Diagnosed |\n" + "|---" * 13 + "|"
    )
    for seed in options.seeds:
        for waste in options.wastes:
            for way in options.ways:
                print(trial(waste, way, seed), flush=True)


if __name__ == "__main__":
    main()
