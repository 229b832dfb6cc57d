"""What the plugin's callbacks cost above a plugin that does nothing, in calls of clock_gettime.

The callbacks are synthetic, on one thread. This is not a GPU job's overhead: see docs/develop/benchmarks.md.
Run it on an idle machine: .venv/bin/python benchmarks/callback_cost.py
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from ccld.environment import PROBE
from ccld_probe.agent.ranks.rings import Rings

SOURCE = Path(__file__).with_suffix(".c")
CC = ["cc", "-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-Werror", f"-I{PROBE.parent / 'native'}", SOURCE]
TURNS = 20_000  # as in the C file
# What is timed, and the most that it may cost.
CASES = {
    "all_reduce": ("16-channel all-reduce", 30),
    "reduce": ("16-channel reduce, fp8", 30),
    "send_step": ("send step", 4),
    "receive_step": ("receive step", 4),
}


def measure(folder: Path, plugin: Path, rounds: int) -> list[list[str]]:
    subprocess.run([*CC, "-DIDLE_PLUGIN", "-shared", "-fPIC", "-o", folder / "idle.so"], check=True)
    subprocess.run([*CC, "-ldl", "-o", folder / "driver"], check=True)
    environment = {"CCLD_RING_DIR": str(folder / "rings"), "CCLD_DETAIL": "links", "CCLD_RUN": "benchmark"}
    command = [folder / "driver", str(rounds), folder / "idle.so", plugin]
    lines = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    # A plugin that recorded nothing would be cheap.
    (rank,) = Rings(folder / "rings").read(time.monotonic())
    assert rank.communicators["timed"].sum() == 2 * TURNS * rounds, "the ring lacks operations"
    assert rank.ring.links()["done"].sum() == 2 * TURNS * rounds, "the ring lacks steps"
    return [line.split() for line in lines]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 40), default=31, metavar="1..39")  # the ring keeps 39
    parser.add_argument("--plugin", type=Path, default=PROBE / "libccld.so")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lines = measure(Path(folder), options.plugin.absolute(), options.rounds)
    ns, callbacks = defaultdict(list), {}
    for who, what, count, took_ns in lines:
        ns[who, what].append(float(took_ns))
        callbacks[what] = count
    clock_ns, missed = np.array(ns["clock", "read"]), False
    print(f"Synthetic callbacks, {options.rounds} alternating rounds. One clock_gettime: {np.median(clock_ns):.1f} ns.")
    print(f"{'':24}callbacks  idle ns  ccld ns  added clock calls (10th to 90th percentile)  target")
    for what, (title, target) in CASES.items():
        idle, ours = np.array(ns["idle", what]), np.array(ns["ccld", what])
        low, median, high = np.percentile((ours - idle) / clock_ns, [10, 50, 90])
        added = f"{median:.1f} ({low:.1f} to {high:.1f})"
        print(f"{title:24}{callbacks[what]:>9}{np.median(idle):9.0f}{np.median(ours):9.0f}  {added:43}  {target}")
        missed |= median > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
