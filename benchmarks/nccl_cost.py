"""What the plugin costs inside stock NCCL, over the stand-in's sockets, as ratios to a job with no plugin.

Each level has a job of two ranks, and the jobs take turns in a random order. There is no GPU: see
docs/develop/benchmarks.md.
Run it on an idle machine: .venv/bin/python benchmarks/nccl_cost.py
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ccld.environment import PROBE
from ccld_probe.agent.ranks.rings import Rings
from support import nccl_rig

RANKS = 2
# Bytes, and all-reduces in one turn.
SIZES = {"16 MiB": (16 << 20, 3), "1 MiB": (1 << 20, 30), "1 KiB": (1 << 10, 200)}
BANDWIDTHS = 2  # the first so many are given as bandwidths, and the rest as times
BARE, AGAIN, PYTORCH = "no plugin", "no plugin, again", "auto, in PyTorch"
LEVELS = {BARE: None, AGAIN: None, "calls": "calls", PYTORCH: "auto", "auto": "auto", "links": "links"}
# Processes differ by where their memory and threads fall, so errors are taken over fresh sets of them.
SETS, STUDENTS_T = 8, 2.365
_FLOAT32, _SUM = 7, 0

Job = list["subprocess.Popen[str]"]


def serve_as_rank() -> None:
    from support.nccl_rig import nccl
    from support.nccl_rig.libraries import libnccl

    comm = nccl.init()
    source, result = (array("f", bytes(max(size for size, _ in SIZES.values()))) for _ in range(2))
    buffers = source.buffer_info()[0], result.buffer_info()[0]
    for line in sys.stdin:
        size_bytes, count = map(int, line.split())
        comm.all_reduce([0.0])
        began_s = time.perf_counter()
        for _ in range(count):  # the rig's own call would copy the buffers
            libnccl().ncclAllReduce(*buffers, size_bytes // 4, _FLOAT32, _SUM, comm._handle, comm._stream)
        comm.all_reduce([0.0])
        print((time.perf_counter() - began_s) / count, flush=True)
    comm.destroy()


@contextlib.contextmanager
def job_at(level: str, rig: nccl_rig.Rig, folder: Path) -> Iterator[Job]:
    folder.mkdir()
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("NCCL_", "CCLD_"))}
    variables |= {"NCCL_PROFILER_PLUGIN": "none"}
    if detail := LEVELS[level]:
        variables |= {"NCCL_PROFILER_PLUGIN": str(PROBE / "libccld.so"), "CCLD_NEXT_PROFILER": "none"}
        variables |= {"CCLD_DETAIL": detail, "CCLD_RING_DIR": str(folder / "rings"), "CCLD_RUN": "benchmark"}
    if level == PYTORCH:
        variables["LD_PRELOAD"] = str(rig.library_dir / "libtorch_cuda.so")
    command = [sys.executable, __file__, "--rank"]
    environments = [variables | rig.env(rank, RANKS, folder) for rank in range(RANKS)]
    pipe = subprocess.PIPE
    job = [subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) for env in environments]
    try:
        yield job
        if detail:  # a plugin that recorded nothing would be cheap
            rank = Rings(folder / "rings").read(time.monotonic())[0]
            assert rank.communicators["calls"].all() and bool(len(rank.ring.links())) == (detail != "calls"), level
    finally:
        for process in job:
            process.kill()
            process.communicate()


def take_turn(job: Job, size_bytes: int, count: int) -> float:
    for process in job:
        print(size_bytes, count, file=process.stdin, flush=True)
    return max(float(process.stdout.readline()) for process in job if process.stdout)


def measure_set(rig: nccl_rig.Rig, folder: Path, until_s: float) -> np.ndarray:
    """Seconds for one all-reduce, by round, level and size."""
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(job_at(level, rig, folder / str(at))) for at, level in enumerate(LEVELS)]
        for job in jobs:
            for size_bytes, _ in SIZES.values():
                take_turn(job, size_bytes, 1)
        rounds: list[np.ndarray] = []
        while not rounds or time.monotonic() < until_s:
            rounds.append(np.zeros((len(LEVELS), len(SIZES))))
            for column, turn in enumerate(SIZES.values()):
                for row in random.sample(range(len(jobs)), len(jobs)):
                    rounds[-1][row, column] = take_turn(jobs[row], *turn)
    return np.array(rounds)


def report(sets: list[np.ndarray]) -> None:
    release, rounds = ".".join(map(str, nccl_rig.version())), np.concatenate(sets)
    print(f"NCCL {release} on loopback sockets, {RANKS} ranks, no GPU. {len(rounds)} rounds in {SETS} sets of jobs.")
    print("Ratios to no plugin, with 95% intervals over the sets. The second row shows the noise.")
    titles = [f"{name} {'bus bandwidth' if at < BANDWIDTHS else 'time'}" for at, name in enumerate(SIZES)]
    print(f"{'':18}" + "".join(f"{title:>24}" for title in titles))
    bus_bytes = np.array([size for size, _ in SIZES.values()]) * 2 * (RANKS - 1) / RANKS
    bare_s = np.median(rounds[:, 0], axis=0)
    bare = [f"{rate / 1e6:.0f} MB/s" for rate in (bus_bytes / bare_s)[:BANDWIDTHS]]
    bare += [f"{seconds * 1e6:.0f} us" for seconds in bare_s[BANDWIDTHS:]]
    print(f"{BARE:18}" + "".join(f"{cell:>24}" for cell in bare))
    logs = np.array([np.median(np.log(one / one[:, :1]), axis=0) for one in sets])
    logs[..., :BANDWIDTHS] *= -1
    ratios, errors = np.exp(logs.mean(axis=0)), STUDENTS_T * logs.std(axis=0, ddof=1) / np.sqrt(SETS)
    for row, level in list(enumerate(LEVELS))[1:]:
        cells = (f"{ratio:.3f} ± {ratio * error:.3f}" for ratio, error in zip(ratios[row], errors[row], strict=True))
        print(f"{level:18}" + "".join(f"{cell:>24}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=160, help="for the whole run (default: %(default)s)")
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        return serve_as_rank()
    if reason := nccl_rig.unavailable():
        sys.exit(reason)
    began_s = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        rig = nccl_rig.build(Path(scratch, "rig"))
        # The plugin knows a PyTorch process by this library's name.
        subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", rig.library_dir / "libtorch_cuda.so"], check=True)
        ends_s = [began_s + options.seconds * (number + 1) / SETS for number in range(SETS)]
        return report([measure_set(rig, Path(scratch, str(at)), until_s) for at, until_s in enumerate(ends_s)])


if __name__ == "__main__":
    main()
