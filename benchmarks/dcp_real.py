"""Wall time of the trainer and its baselines on 2 real single-thread ranks, and what the simulator predicts for it.

Every way trains the same Llama on the same epoch through the same runtime, under DDP with AdamW. Only the plans differ.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from dcp import baselines
from dcp.simulator import simulate
from transformers import LlamaConfig, LlamaForCausalLM

import ccld_dcp
from ccld_dcp._data.order import draw_steps

RANKS = 2
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
}
MEDIAN, SIGMA, SHORTEST, LONGEST = 100, 1.3, 8, 4096  # of the log-normal lengths
TOKENS_PER_STEP = 12_000
BASELINE = "bucket parallel"


def run_plans(run, model, optimizer, dataset, plans):
    """The seconds that these plans take, on the slower rank."""
    steps = [np.array([index for one in plan.placements for index in one.sample_ids], int) for plan in plans]
    with (
        mock.patch("ccld_dcp._training.run.draw_steps", lambda *_: steps),
        mock.patch("ccld_dcp._data.loading.plan_step", lambda *_, lockstep, turn: plans[turn]),
    ):
        epoch = run.steps(dataset, tokens_per_step=TOKENS_PER_STEP)
        dist.barrier()
        started = time.perf_counter()
        for step in epoch:
            for batch in step:
                batch.backward(model(**batch.inputs).loss)
            optimizer.step()
            optimizer.zero_grad()
    dist.barrier()
    return time.perf_counter() - started


def measure(limit_mb, options):
    torch.manual_seed(0)
    draws = np.random.default_rng(options.seed).lognormal(math.log(MEDIAN), SIGMA, options.samples)
    lengths = draws.clip(SHORTEST, LONGEST).astype(np.int64)
    dataset, grids = [{"input_ids": torch.randint(SHAPE["vocab_size"], (n,))} for n in lengths], lengths[:, None]
    model = torch.nn.parallel.DistributedDataParallel(LlamaForCausalLM(LlamaConfig(**SHAPE)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    run = ccld_dcp.prepare(model, memory_limit=limit_mb * 10**6, cache_dir=options.cache)
    started = time.perf_counter()
    list(run.steps(dataset, tokens_per_step=TOKENS_PER_STEP))
    profiling_s, costs = time.perf_counter() - started, run._profile.costs

    # What a step costs with no sample in it: a filler, the reduction and the optimizer.
    empty = [run_plans(run, model, optimizer, dataset, [ccld_dcp.Plan(RANKS, ())] * 5) / 5 for _ in range(3)]
    dist.broadcast_object_list(empty)
    filler_s = costs.plain.pass_seconds
    step_s = max(0.0, statistics.median(empty) - filler_s)
    steps = draw_steps(lengths, TOKENS_PER_STEP, options.seed)
    ways = {
        BASELINE: baselines.best_bucket_parallel(grids, costs, RANKS, seed=options.seed, step_seconds=step_s),
        "balanced packing": baselines.balanced_packing(steps, grids, costs, RANKS),
        "DCP-inter": baselines.inter_only(steps, grids, costs, RANKS),
        "DCP-inter and intra": baselines.dcp(steps, grids, costs, RANKS),
    }
    times = {name: [] for name in ways}
    for number in range(options.rounds):
        for name in list(ways)[:: -1 if number % 2 else 1]:  # back and forth, so that drift favours none
            times[name].append(run_plans(run, model, optimizer, dataset, ways[name]))
    if dist.get_rank():
        return
    print(f"\n{limit_mb} MB; {lengths.sum():,} tokens, {lengths.max():,} the longest; profiled in {profiling_s:.0f} s")
    print(
        "; ".join(f"size {size} holds {row[0]:,} to {row[-1]:,} tokens a rank" for size, row in costs.capacity.items())
    )
    print(
        "| Way | Steps | Seconds | Speed (range over rounds) | Simulated seconds | Error |\n|---|---|---|---|---|---|"
    )
    for name, plans in ways.items():
        seconds = statistics.median(times[name])
        ratios = [theirs / ours for theirs, ours in zip(times[BASELINE], times[name], strict=True)]
        predicted = simulate(plans, grids, costs, step_seconds=step_s, filler_seconds=filler_s).seconds
        speed = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {len(plans)} | {seconds:.1f} | {speed} | {predicted:.1f} | {predicted / seconds - 1:+.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limits", type=int, nargs="+", default=[80, 160], metavar="MB", help="memory limits to try")
    parser.add_argument("--samples", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cache:
        dist.init_process_group("gloo")
        for limit_mb in options.limits:
            measure(limit_mb, options)
        return dist.destroy_process_group()
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*launcher, *sys.argv, "--cache", cache], env=environment, check=True)


if __name__ == "__main__":
    main()
