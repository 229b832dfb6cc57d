"""What a real analyzer costs, and how soon it names the culprit, as `ccld simulate` streams ever more ranks to it.

Run it on an idle machine: .venv/bin/python benchmarks/scale.py
"""

import argparse
import contextlib
import itertools
import re
import statistics
import tempfile
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import psutil

from support.lab import Lab, verdict

ROUTES = ("/v1/jobs", "/v1/diagnoses", "/metrics", "/healthz")
ASK_EVERY_S = 0.1
SETTLES_S, WATCHED_S = 15, 20  # from the start and from the onset


class Reading(NamedTuple):
    at: float
    cpu_s: float
    received: float

    def since(self, earlier):
        """Cores, and bytes a second."""
        return tuple((now - then) / (self.at - earlier.at) for now, then in zip(self[1:], earlier[1:], strict=True))


def read(analyzer):
    received = float(re.search(r"^ccld_received_bytes_total (\S+)", analyzer.text("/metrics"), re.MULTILINE)[1])
    return Reading(time.monotonic(), sum(psutil.Process(analyzer.process.pid).cpu_times()[:2]), received)


def peak_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@contextlib.contextmanager
def asking(analyzer):
    """Yields the seconds that REST takes to answer, from the first agent's call to the end."""
    seconds, done = [], threading.Event()

    def ask():
        for route in itertools.cycle(ROUTES):
            began = time.monotonic()
            analyzer.text(route)
            seconds.append(time.monotonic() - began)
            if done.wait(ASK_EVERY_S):
                return

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        yield seconds
    finally:
        done.set()
        thread.join()


def trial(lab, ranks, fault, after_s, jobs):
    analyzer, culprit, named_s = lab.analyzer(), ranks * 5 // 8 + 3, float("inf")
    arguments = ["--ranks", ranks, "--fault", fault, "--culprit", culprit, "--after", after_s]
    for seed in range(1, jobs):
        lab.ccld("simulate", "--analyzer", analyzer.grpc, "--ranks", ranks, "--seed", seed).until("Fault: ")
    with asking(analyzer) as answers_s:
        simulator = lab.ccld("simulate", "--analyzer", analyzer.grpc, *arguments)
        simulator.until("Fault: ")
        time.sleep(SETTLES_S)
        settled = read(analyzer)
        while not (onset := re.search(r"Onset at (\S+): ", simulator.out)):
            assert simulator.poll() is None, lab.logs()
            time.sleep(0.05)
        struck, onset_s, early = read(analyzer), datetime.fromisoformat(onset[1]).timestamp(), analyzer.diagnoses()
        while time.time() < onset_s + WATCHED_S:
            if named_s > WATCHED_S and any(verdict(one)[1] == [culprit] for one in analyzer.diagnoses()):
                named_s = time.time() - onset_s
            time.sleep(0.2)
        ended = read(analyzer)
    right = not early and [verdict(one) for one in analyzer.diagnoses()] == [(fault, [culprit], [])]
    (cores, rate), (faulty_cores, _) = struck.since(settled), ended.since(struck)
    notes = [
        line for process in (simulator, analyzer.process) for line in process.err.splitlines() if "warning" in line
    ]
    print(
        f"| {ranks:,} | `{fault}` | {cores:.2f} | {faulty_cores:.2f} | {peak_bytes(analyzer.process) / 1e9:.2f} GB | "
        f"{rate / 1e6:.1f} MB/s | {named_s:.1f} s | {statistics.quantiles(answers_s, n=100)[-1] * 1e3:.0f} ms | "
        f"{'yes' if right else [verdict(one) for one in analyzer.diagnoses()]} |",
        *notes,
        sep="\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 4096, 16_384])
    parser.add_argument("--faults", nargs="+", default=["not_entered/stalled", "computation_slow/straggler"])
    parser.add_argument("--after", type=float, default=120, help="healthy seconds, in which the histories fill")
    parser.add_argument("--jobs", type=int, default=1, help="of that size at once; all but one are healthy")
    options = parser.parse_args()
    print("Simulated ranks, real gRPC streams, a real analyzer. Targets at 16,384: 0.8 cores, 2 GB, 10 s, 100 ms.")
    print("| Ranks | Fault | Cores before | Cores after | Peak memory | Received | Named after | REST p99 | Alone |")
    for ranks, fault in itertools.product(options.ranks, options.faults):
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(Path(folder))) as lab:
            trial(lab, ranks, fault, options.after, options.jobs)


if __name__ == "__main__":
    main()
