"""The CPU and memory that `ccld agent` takes to read 8 busy ranks and stream to an analyzer.

Run it on an idle machine: .venv/bin/python benchmarks/agent_cost.py
"""

import argparse
import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from support.gpus import Gpus
from support.infiniband import Ports
from support.lab import Lab, verdict, wait_for
from support.paths import ROOT, SUPPORT

RANKS, RATE = 8, 3000
TARGET_CORE_SHARE, TARGET_BYTES, TARGET_RING_BYTES = 0.03, 100e6, 4e6
RATE_TOLERANCE = 0.01
NVLINKS = 18  # as on an H100
# Until the agent's history of each rank's calls is full.
WARM_UP_S = 12
# When a whole job stops, the agent samples every stack with py-spy for about this long, and then once in 20 s.
EXAMINED_S = 25
SOURCE = f"""\
Real: `ccld agent`, `ccld analyzer`, gRPC on loopback, and the plugin in {RANKS} processes.
Stand-ins: NCCL's callbacks (agent_load.c: a rank has 13 communicators, 16 channels and 100 idle sockets), a folder of
{RANKS} InfiniBand ports, and NVML with {RANKS} GPUs. What real drivers spend on answering is not in these figures.
"""
RANK = """
import ctypes, sys, time
made = ctypes.CDLL(sys.argv[1]).train(*(ctypes.c_uint64(int(number)) for number in sys.argv[2:]))
print(f"took {time.monotonic() - int(sys.argv[2]) / 1e9} s and made {made}", flush=True)
time.sleep(10**6)
"""


class Cost(NamedTuple):
    core_share: float
    resident_bytes: list[int]


def cpu_s(process: psutil.Process) -> float:
    """With every thread, and every child that has ended or still runs."""
    total = sum(process.cpu_times()[:4])
    for child in process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += cpu_s(child)
    return total


def resident_bytes(process: psutil.Process) -> int:
    """Pages that children share count once."""
    total = process.memory_info().rss
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.exe() != process.exe():  # until it has started its program, it shows the agent's own memory
                total += child.memory_full_info().pss
    return total


def measure(agent: psutil.Process, seconds: float) -> Cost:
    began, used_s, resident = time.monotonic(), cpu_s(agent), []
    while time.monotonic() - began < seconds:
        time.sleep(0.23)  # out of step with the agent's reads
        resident.append(resident_bytes(agent))
    return Cost((cpu_s(agent) - used_s) / (time.monotonic() - began), resident)


def build_library(library: Path, *arguments: object) -> None:
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, *arguments, "-ldl", "-o", library], check=True)


def build_nvml(folder: Path) -> Path:
    """The tests' stand-in, but that its wait for Xids blocks as a driver's does, and does not poll a file."""
    original = SUPPORT / "nccl_rig/nvml"
    sources = shutil.copytree(original, folder / "nvml")
    header, changes = re.subn(r"POLL_MS = \d+", "POLL_MS = 2000", (sources / "state.h").read_text())
    assert changes == 1
    (sources / "state.h").write_text(header)
    build_library(sources / "libnvidia-ml.so.1", *sources.glob("*.c"), f"-I{original}")
    return sources


def show(name: str, figure: str, target: str = "", met: bool = True) -> bool:
    print(f"{name:38}{figure:27} {target:20}{'' if met else 'MISSED'}".rstrip(), flush=True)
    return met


def run(lab: Lab, seconds: int, rest_s: float, short_lived: int) -> bool:
    load = lab.folder / "agent_load.so"
    build_library(load, Path(__file__).with_name("agent_load.c"), f"-I{ROOT}/probe/ccld_probe/native")
    gpus, ports = Gpus(lab.folder, build_nvml(lab.folder), RANKS), Ports(lab.folder / "sys")
    for gpu in range(RANKS):
        gpus.set(gpu, nvlinks="1" * NVLINKS)
        ports.add(f"mlx5_{gpu}:1")
    analyzer = lab.analyzer()
    agent = psutil.Process(lab.agent(analyzer, **gpus.variables, **ports.variables).pid)
    gpus.wait_until_watched()
    (lab.folder / "gpus.calls").unlink()  # or the stand-in would go on logging each call

    operations = RATE * (WARM_UP_S + seconds)
    command = [sys.executable, lab.script(RANK), load, time.monotonic_ns() + 10**9, RATE, operations, short_lived]
    ranks = [lab.probed(command, RANK=rank, WORLD_SIZE=RANKS, CCLD_DETAIL="links") for rank in range(RANKS)]
    for gpu, rank in enumerate(ranks):
        gpus.place(rank.pid, gpu)
    warming = measure(agent, 1 + WARM_UP_S)
    busy = measure(agent, seconds - 0.5)
    endings = [rank.until(r"took (\S+) s and made (\d+)") for rank in ranks]
    wait_for(lambda: [job["operations"] for job in analyzer.jobs()] == [RANKS * operations], lab.logs)
    examining, resting = measure(agent, EXAMINED_S), measure(agent, rest_s)

    (job,), diagnoses = analyzer.jobs(), [verdict(diagnosis) for diagnosis in analyzer.diagnoses()]
    rate = operations / max(float(ending[1]) for ending in endings)
    peak = max(warming.resident_bytes + busy.resident_bytes)
    third = len(busy.resident_bytes) // 3
    early, late = max(busy.resident_bytes[:third]), max(busy.resident_bytes[-third:])
    ring_bytes = max(path.stat().st_size for path in lab.rings.glob("*.ring"))
    if short_lived:
        show("short-lived communicators a rank", f"{int(endings[0][2]):,}")
    checks = [
        show("operations a second, slowest rank", f"{rate:,.0f}", f"{RATE:,}", abs(rate / RATE - 1) < RATE_TOLERANCE),
        show("operations that the analyzer counted", f"{job['operations']:,}", f"{RANKS * operations:,}"),
        show("records dropped", f"{job['dropped_records']:,}", "0", not job["dropped_records"]),
        show("diagnoses", str(diagnoses or 0), "0", not diagnoses),
    ]
    share, target = busy.core_share, f"under {TARGET_CORE_SHARE:.0%}"
    checks.append(show("agent's CPU", f"{share:.2%} of a core", target, share < TARGET_CORE_SHARE))
    for name, size, most in (("agent's memory, peak", peak, TARGET_BYTES), ("a ring", ring_bytes, TARGET_RING_BYTES)):
        checks.append(show(name, f"{size / 1e6:.1f} MB", f"under {most / 1e6:.0f} MB", size < most))
    show("agent's memory, first and last third", f"{early / 1e6:.1f} and {late / 1e6:.1f} MB")
    print("\nOnce all ranks have stopped, with py-spy reading their stacks (no target):")
    for name, cost in ((f"the first {EXAMINED_S} s", examining), (f"the next {rest_s:.0f} s", resting)):
        show(name, f"{cost.core_share:.2%} of a core", f"peak {max(cost.resident_bytes) / 1e6:.1f} MB")
    return all(checks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="of load that are measured")
    parser.add_argument("--rest-seconds", type=float, default=40)
    parser.add_argument("--short-lived", type=int, default=0, help="more communicators that each rank makes and closes")
    options = parser.parse_args()
    print(SOURCE)
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory(dir="/dev/shm") as rings,
        contextlib.closing(Lab(Path(folder))) as lab,
    ):
        lab.rings = Path(rings)
        show("", "measured", "target")
        sys.exit(not run(lab, options.seconds, options.rest_seconds, options.short_lived))


if __name__ == "__main__":
    main()
