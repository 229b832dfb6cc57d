"""A real analyzer's memory while simulated jobs, healthy and not, come and go.

Run it with: .venv/bin/python benchmarks/soak.py
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from support.lab import Lab, verdict

AT_ONCE = 4
SIZES = (16, 64, 128, 256)
FAULTS = (None, "not_entered/stalled", "not_entered/exited", "inconsistent/op_mismatch", "computation_slow/straggler")
# An ended job keeps its state for a minute, and its much smaller heat map for 15.
WARM_UP_MINUTES = 4


def start(lab, analyzer, number, expected):
    """Sizes and faults go round, so that each minute has about the same work."""
    chance, name = random.Random(number), f"job-{number}"
    ranks, fault = SIZES[number % len(SIZES)], FAULTS[number % len(FAULTS)]
    arguments = ["--job", name, "--ranks", ranks, "--seed", number, "--seconds", chance.uniform(25, 35)]
    expected[name] = [(fault, [chance.randrange(ranks)], [])] if fault else []
    if fault:
        arguments += ["--fault", fault, "--culprit", expected[name][0][1][0], "--after", 10]
    return lab.ccld("simulate", "--analyzer", analyzer.grpc, *arguments)


def soak(lab, minutes):
    analyzer, running, expected, levels = lab.analyzer(), [], {}, []
    process = psutil.Process(analyzer.process.pid)
    print("| Minute | Jobs so far | Resident | Descriptors |")
    for minute in range(1, minutes + 1):
        readings, until = [], time.monotonic() + 60
        while time.monotonic() < until:
            running = [job for job in running if job.poll() is None]
            if len(running) < AT_ONCE:
                running.append(start(lab, analyzer, len(expected), expected))
            readings.append(process.memory_info().rss / 1e6)
            analyzer.jobs()
            time.sleep(1)
        levels.append(statistics.mean(readings))
        print(f"| {minute} | {len(expected)} | {levels[-1]:.0f} MB | {process.num_fds()} |", flush=True)
    for job in running:
        job.wait()
    found = {name: [verdict(one) for one in analyzer.diagnoses(f"job={name}")] for name in expected}
    wrong = {name: found[name] for name in expected if found[name] != expected[name]}
    print(f"{len(expected) - len(wrong)} of {len(expected)} jobs have exactly the right diagnoses.", *wrong.items())
    if len(level := levels[WARM_UP_MINUTES:]) > 3:
        first, second = statistics.mean(level[: len(level) // 2]), statistics.mean(level[len(level) // 2 :])
        print(f"After {WARM_UP_MINUTES} minutes, the second half holds {second / first:.3f} times the first's memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(Path(folder))) as lab:
        soak(lab, options.minutes)


if __name__ == "__main__":
    main()
