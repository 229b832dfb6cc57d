"""What the PyTorch hook adds to a DDP step, and to one call. Real processes on gloo, with no agent and no GPU.

Run it on an idle machine: .venv/bin/python benchmarks/hook_cost.py

A step is forward, backward and SGD on a stack of linear layers, on 2 ranks with one compute thread each. The batch is
sized for about 100 ms, and nothing sleeps. A run starts three such jobs: one with the hook and two without. They take
single steps in turn, in changing order, so that the machine's drift falls on all alike, and the run's figure is the
median ratio of paired steps. Each run has new processes, and the 95% interval is over runs. The control compares the
two jobs without the hook: its interval should hold zero.
"""

import argparse
import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # or each rank's first optimizer would import it
import torch.distributed as dist
from scipy import stats

from ccld_probe.agent.ranks.rings import Rings
from ccld_probe.hook import _install

TARGET_PERCENT = 1
STEP_S = 0.1
RANKS, LAYERS, WIDTH = 2, 48, 384
BUCKETS_MB = {"DDP's default buckets": None, "a bucket for each layer": 0.5}
WARM_UP_STEPS = 3  # DDP rebuilds its buckets in the second
TURNS = list(itertools.permutations(range(3))) * 2
CALLS_A_TURN = 200
LIBRARY = str(Path(_install.__file__).with_name("libccld.so"))

Work = Callable[[int], Any]
Job = Callable[[int], float]


def training(bucket_mb: float | None) -> Work:
    layers = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
    model = torch.nn.Sequential(*itertools.chain(*((layer, torch.nn.Tanh()) for layer in layers)))
    for weight in model.parameters():  # or the signal would die away into denormal numbers, which are slow
        torch.nn.init.normal_(weight, std=1.2 / WIDTH**0.5)
    replicated = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket_mb)
    optimizer = torch.optim.SGD(replicated.parameters(), lr=1e-4)

    def step(batch: int) -> None:
        optimizer.zero_grad(set_to_none=False)
        replicated(torch.randn(batch, WIDTH)).square().mean().backward()
        optimizer.step()

    return step


def calling(path: str) -> Work:
    """On a device's paths the backend is torch's fake one under NCCL's name, which returns at once as NCCL does."""
    from torch.testing._internal.distributed.fake_pg import _create_fake_pg

    group, tensor = None, torch.zeros(16)
    if path == "plugin":
        profiler = (ctypes.c_void_p * 2).in_dll(ctypes.CDLL(LIBRARY), "ncclProfiler_v5")
        init = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 8)(profiler[1])
        init(ctypes.byref(ctypes.c_void_p()), 1, ctypes.byref(ctypes.c_int()), None, 1, 1, 0, None)
    if path in ("plugin", "no plugin"):
        os.environ["NCCL_PROFILER_PLUGIN"] = LIBRARY if path == "plugin" else "another"
        dist.Backend.register_backend("nccl-stand-in", _create_fake_pg, extended_api=True, devices=["cpu"])
        group = dist.new_group(backend="nccl-stand-in")

    def calls(count: int) -> None:
        for _ in range(count):
            if path == "asynchronous":
                dist.all_reduce(tensor, async_op=True).wait()
            else:
                dist.all_reduce(tensor, group=group)

    return calls


def serve(pipe: Connection, folder: Path, rank: int, size: int, hooked: bool, prepare: Callable[[], Work]) -> None:
    os.environ.update(CCLD_RING_DIR=str(folder / "rings"), CCLD_RUN="benchmark", GLOO_SOCKET_IFNAME="lo")
    if hooked:
        _install.install()
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    work = prepare()
    while True:
        work(pipe.recv())
        pipe.send(None)


@contextlib.contextmanager
def job(size: int, hooked: bool, prepare: Callable[[], Work]) -> Iterator[Job]:
    """Yields a function that has all ranks do their work once, and returns the seconds that took."""
    forking = multiprocessing.get_context("fork")
    pipes = [forking.Pipe() for _ in range(size)]

    def timed(amount: int) -> float:
        began = time.perf_counter()
        for ours, _ in pipes:
            ours.send(amount)
        for ours, _ in pipes:
            ours.recv()
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, contextlib.ExitStack() as ending:
        for rank, (_, theirs) in enumerate(pipes):
            process = forking.Process(target=serve, args=(theirs, Path(folder), rank, size, hooked, prepare))
            process.start()
            ending.callback(process.join)
            ending.callback(process.kill)
            theirs.close()
        yield timed
        if hooked and [rank.progress > len(TURNS) for rank in rings(folder)] != [True] * size:
            raise SystemExit("The hook recorded nothing, so its cost was not measured.")


def rings(folder: str) -> list[Any]:
    return list(Rings(Path(folder, "rings")).read(time.monotonic()))


def run(size: int, prepare: Callable[[], Work], amount: int, place: int) -> list[tuple[float, float, float]]:
    """Each turn's seconds: without the hook, with it, and in the control. `place` rotates which job starts first."""
    with contextlib.ExitStack() as stack:
        roles = [(place + number) % 3 for number in range(3)]
        jobs = {role: stack.enter_context(job(size, role == 1, prepare)) for role in roles}
        for _, role in itertools.product(range(WARM_UP_STEPS), roles):
            jobs[role](amount)
        turns = [{role: jobs[role](amount) for role in order} for order in TURNS]
    return [(turn[0], turn[1], turn[2]) for turn in turns]


def batch_for_a_step(bucket_mb: float | None) -> int:
    with job(RANKS, False, lambda: training(bucket_mb)) as step:
        batch = 16
        for _ in range(5):
            seconds = min(step(batch) for _ in range(WARM_UP_STEPS))
            batch = max(round(batch * STEP_S / seconds), 1)
    return batch


def interval(figures: list[float]) -> tuple[float, float]:
    return statistics.mean(figures), stats.t.ppf(0.975, len(figures) - 1) * stats.sem(figures)


def measure_steps(name: str, seconds: float) -> None:
    deadline, batch = time.monotonic() + seconds, batch_for_a_step(BUCKETS_MB[name])
    runs: list[list[tuple[float, float, float]]] = []
    while len(runs) < 3 or time.monotonic() < deadline:
        runs.append(run(RANKS, lambda: training(BUCKETS_MB[name]), batch, len(runs)))
    added, error = interval([100 * statistics.median(2 * b / (a + c) - 1 for a, b, c in turns) for turns in runs])
    control = interval([100 * statistics.median(c / a - 1 for a, _, c in turns) for turns in runs])
    step_ms = 1000 * statistics.median(turn[0] for turns in runs for turn in turns)
    outcome = "met" if added + error < TARGET_PERCENT else "missed" if added - error > TARGET_PERCENT else "unresolved"
    print(f"{name}: a step of {step_ms:.0f} ms (batch {batch}), {len(runs)} runs of {len(TURNS)} pairs")
    print(f"  the hook adds  {added:+.2f}% ± {error:.2f}   target under {TARGET_PERCENT}%: {outcome}")
    print("  control        {:+.2f}% ± {:.2f}".format(*control), flush=True)


def measure_calls() -> None:
    print("One all-reduce of 64 bytes on one rank, in microseconds (no target)   bare   added")
    for path, name in {
        "blocking": "gloo, blocking",
        "asynchronous": "gloo, asynchronous",
        "plugin": "stand-in for NCCL, plugin loaded (its callbacks not included)",
        "no plugin": "stand-in for NCCL, no plugin",
    }.items():
        turns = [turn for place in range(3) for turn in run(1, lambda path=path: calling(path), CALLS_A_TURN, place)]
        bare = statistics.median(turn[0] for turn in turns) / CALLS_A_TURN * 1e6
        added = statistics.median(b - (a + c) / 2 for a, b, c in turns) / CALLS_A_TURN * 1e6
        print(f"  {name:65} {bare:6.1f}  {added:+6.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=140, help="for the steps; 4 times as long halves the interval")
    parser.add_argument("--only", choices=("calls", "default", "small"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()  # or a fork's first collection would copy every page
    print(f"Real processes: torch {torch.__version__}, gloo on loopback, {len(os.sched_getaffinity(0))} cores")
    for (only, share), name in zip((("default", 0.75), ("small", 0.25)), BUCKETS_MB, strict=True):
        if options.only in (None, only):
            measure_steps(name, options.seconds * (1 if options.only else share))
    if options.only in (None, "calls"):
        measure_calls()


if __name__ == "__main__":
    main()
