"""How long one pass of all the rules takes over a simulated job, for each class of fault.

Run it on an idle machine: .venv/bin/python benchmarks/locating_pass.py
"""

import argparse
import statistics
import time

from ccld.simulation.cluster.faults import Injection
from ccld.simulation.cluster.state import Cluster
from ccld_analyzer.diagnosis.engine import assess
from ccld_analyzer.schema.verdicts import Verdict
from support.paces.streaming import Streaming

FAULTS = (
    *("not_entered/stalled", "not_entered/exited", "inconsistent/op_mismatch", "inconsistent/deadlock"),
    *("hardware_fault/gpu", "hardware_fault/link", "computation_slow/straggler", "communication_slow/link"),
    "mixed_slow/straggler",
)
PASSES = 21


def pass_ms(watch):
    """A pass keeps nothing for the next, and is given no memory of an open diagnosis. So each one locates afresh."""
    times = []
    for _ in range(PASSES):
        began = time.perf_counter()
        findings = assess(watch.attempt.job, watch.clock).findings
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3, [(f"{one.kind}/{one.cause}", one.culprits) for one in findings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4096])
    parser.add_argument("--faults", nargs="+", default=FAULTS)
    parser.add_argument("--after", type=float, default=60, help="healthy seconds before a slowdown")
    options = parser.parse_args()
    print(f"Simulated ranks, in one process. The median of {PASSES} passes. Target at 4,096 ranks: 50 ms.")
    print("| Ranks | Fault | Healthy | Locating | Right |")
    for ranks in options.ranks:
        for fault in options.faults:
            after_s, culprit = options.after if "_slow/" in fault else 8, ranks * 5 // 8 + 3
            watch = Streaming(Cluster(ranks, 0, Injection(Verdict(fault), culprit, after_s)))
            list(watch.run(after_s))
            healthy_ms, _ = pass_ms(watch)
            list(watch.run(12))
            locating_ms, found = pass_ms(watch)
            right = "yes" if found == [(fault, (culprit,))] else found
            print(f"| {ranks:,} | `{fault}` | {healthy_ms:.0f} ms | {locating_ms:.0f} ms | {right} |", flush=True)


if __name__ == "__main__":
    main()
