"""Verdicts and their delays for PyTorch jobs on its NCCL backend, at default settings, over the stand-in for CUDA.

Run it on an idle machine: .venv/bin/python benchmarks/nccl_jobs.py
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
from support.lab import Lab  # noqa: E402
from support.nccl_jobs.trial import JOBS, RANKS, VERDICTS, Trial, faults_of, right_verdict  # noqa: E402
from support.system.network import Network  # noqa: E402

VERSIONS = "2.27.7", "2.28.9", "2.30.7", "2.31.2"
TARGETS_S = {"slow": 20, "stall": 10}
# Between two faults, so that the last one's end is not the next one's past.
REST_STEPS = 30


def cells(job: str, healthy_steps: int, first_culprit: int, **variables: str) -> Iterator[tuple[str, bool]]:
    """Yield what was seen of the healthy job and of each fault, and whether that meets its target."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Network(RANKS) as network,
        contextlib.closing(Lab(Path(folder))) as lab,
    ):
        trial = Trial(lab, [ROOT / "tools/stand-in"], job, network, **variables)
        alarms = trial.train(healthy_steps)
        yield f"{alarms or 'silent'}", not alarms
        for culprit, fault in enumerate(VERDICTS, first_culprit):
            if fault not in faults_of(job):
                yield "", True
                continue
            try:
                verdicts, seconds = trial.strike(fault, culprit % RANKS)
            except AssertionError:
                yield f"gave up with {trial.train(0)}", False
                return
            verdicts += trial.train(REST_STEPS * (fault != "kernel"))
            right = verdicts == [right_verdict(job, fault, culprit % RANKS)]
            named = right and not verdicts[0][2]
            wrong = f": {verdicts} for rank {culprit % RANKS}" * (not named)
            yield f"{seconds:.1f} s{wrong}", named and seconds <= TARGETS_S.get(fault, seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--versions", nargs="+", default=VERSIONS, metavar="VERSION")
    parser.add_argument("--jobs", nargs="+", default=JOBS, choices=JOBS)
    parser.add_argument("--backend", default="nccl", choices=("nccl", "nccl2"))
    parser.add_argument("--healthy-steps", type=int, default=120, help="before the first fault; 5 take a second")
    options = parser.parse_args()
    print("Source: PyTorch and stock NCCL in real processes, over the stand-in for CUDA. No GPU.\n")
    print(f"| NCCL | Job | healthy | {' | '.join(VERDICTS)} |\n|---|---|---|{'---|' * len(VERDICTS)}", flush=True)
    missed = 0
    for version in options.versions:
        for job in options.jobs:
            # Over the versions, each fault strikes each rank of each job.
            first = JOBS.index(job) + (VERSIONS.index(version) if version in VERSIONS else 0)
            row = list(cells(job, options.healthy_steps, first, STAND_IN_NCCL=version, BACKEND=options.backend))
            missed += sum(not met for _, met in row)
            print(
                f"| {version} | {job} | {' | '.join(seen + ' MISSED' * (not met) for seen, met in row)} |", flush=True
            )
    print(f"\n{missed} missed.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
