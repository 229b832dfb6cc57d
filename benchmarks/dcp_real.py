"""Wall time of the trainer, of packing loops that do not use it, and of bucket parallel, on 2 single-thread ranks.

Every way trains the same Llama from the same weights for one epoch, under DDP with AdamW, in the same memory. All but
bucket parallel, which cannot accumulate, take the same samples in each step, and must reach the same losses.
The times include planning and loading. They leave out profiling, the checks at a run's start, and tuning the loops.
Run it with: .venv/bin/python benchmarks/dcp_real.py
"""

import argparse
import copy
import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
import torch.distributed as dist
from dcp import baselines
from dcp.loops import Loop, Packing, flops
from dcp.simulator import simulate
from transformers import LlamaConfig, LlamaForCausalLM

import ccld_dcp
from ccld_dcp._profiling.memory import metered
from ccld_dcp._training.audit import AUDITED_STEPS

RANKS = 2
VOCABULARY, LAYERS = 256, 6
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
MEDIAN, SHORTEST, LONGEST = 100, 8, 4096  # of the log-normal lengths
CAPS = (1024, 2048, 4096)  # the token caps that a packing loop tries, besides the largest that fits
TUNING_TOKENS = 10_000  # each cap is timed on the epoch's first steps, until they hold so many tokens
LOSS_TOLERANCE = 1e-4  # relative; sums in another order round differently, and Adam magnifies that
BUCKET, OURS = "bucket parallel", "DCP"
# Whether each ablation is held to one parallel size, and to one number of recomputed layers.
ABLATIONS = {
    "DCP, neither strategy": (True, True),
    "DCP, sizes alone": (False, True),
    "DCP, recomputation alone": (True, False),
}


@dataclass(frozen=True)
class Workload:
    sigma: float
    samples: int
    tokens_per_step: int
    limit_mb: int


WORKLOADS = {
    "tight": Workload(1.3, 240, 12_000, 160),
    "ample": Workload(1.3, 240, 12_000, 2000),
    "long-tailed": Workload(2.0, 50, 6000, 2000),
}


class Bench:
    """One workload's data and models. Each way of training returns what `timed` does."""

    def __init__(self, workload, seed, cache_dir):
        torch.manual_seed(seed)
        draws = np.random.default_rng(seed).lognormal(math.log(MEDIAN), workload.sigma, workload.samples)
        self.lengths = draws.clip(SHORTEST, LONGEST).astype(np.int64).tolist()
        self.grids, self.seed = np.array(self.lengths)[:, None], seed
        # Each token is a little above the one before. The loss then falls fast, and a wrong gradient would show in it.
        self.dataset = [{"input_ids": torch.randint(3, (n,)).cumsum(0) % VOCABULARY} for n in self.lengths]
        llama = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **SHAPE))
        self.config, self.weights = llama.config, copy.deepcopy(llama.state_dict())
        self.loop, self.model = Loop(copy.deepcopy(llama)), torch.nn.parallel.DistributedDataParallel(llama)
        self.run = ccld_dcp.prepare(self.model, memory_limit=workload.limit_mb * 10**6, cache_dir=cache_dir)
        self.epoch = partial(self.run.steps, self.dataset, tokens_per_step=workload.tokens_per_step, seed=seed)
        self.steps = [np.array(step.sample_ids) for step in self.epoch()]
        self.profile, self.plans = self.run._profile, {}
        self.room = cache(partial(self._room, workload.tokens_per_step))

    def _room(self, wanted, recomputed):
        """Measure the max tokens of a loop's pass, up to `wanted`, in the memory that the trainer has for a pass."""
        tokens = 256
        for _ in range(3):  # memory grows at most in proportion, so each estimate fits and improves on the last
            with metered(torch.device("cpu")) as meter:
                self.loop.run_pass(torch.zeros(tokens, dtype=torch.int64).split(256), recomputed, 0.0)
            if (tokens := tokens * self.profile.budget // meter.peak) >= wanted:
                return wanted
        return tokens

    def timed(self, model, train):
        """Train from the first weights. Return the losses, the wall time, and the busier rank's CPU time.

        The CPU time takes the busier rank of each step. It leaves out the waits within a step, and other programs.
        """
        model.module.load_state_dict(self.weights)
        model.zero_grad()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        optimizer.register_step_post_hook(lambda *_: marks.append(time.process_time()))
        dist.barrier()
        started, marks = time.perf_counter(), [time.process_time()]
        losses = train(optimizer)
        dist.barrier()
        dist.all_reduce(spent := torch.tensor([time.perf_counter() - started, *np.diff(marks)]), dist.ReduceOp.MAX)
        return losses, spent[0].item(), spent[1:].sum().item()

    def planned(self, costs):
        plans = baselines.dcp(self.steps, self.grids, costs, RANKS)
        return tuple((one.ranks, one.sample_ids, one.recomputed_layers) for plan in plans for one in plan.placements)

    def trainer(self, name, costs, count=None):
        """Time the trainer's public loop. It plans each step as it goes, from `costs`."""
        self.run._state.profile = replace(self.profile, costs=costs)
        epoch, self.plans[name] = self.epoch(), []

        def train(optimizer):
            losses = []
            for step in itertools.islice(epoch, count):
                for batch in step:
                    batch.backward(self.model(**batch.inputs).loss)
                optimizer.step()
                optimizer.zero_grad()
                losses.append(step.loss)
                self.plans[name].append(step.plan)
            return np.array(losses)

        result = self.timed(self.model, train)
        simulate(self.plans[name], self.grids, costs)  # raises if a plan did not keep to `costs`
        return result

    def looped(self, steps):
        return self.timed(self.loop.model, lambda optimizer: self.loop.train(optimizer, self.dataset, steps))

    def packing(self, settings, count=None):
        steps = map(np.ndarray.tolist, self.steps[:count])
        return self.looped((ids, settings.passes(ids, self.lengths, self.config)) for ids in steps)

    def packing_loops(self):
        """Return each kind of packing loop that the memory calls for, with its quickest token cap."""
        layers = next((layers for layers in range(LAYERS + 1) if self.room(layers) >= max(self.lengths)), None)
        if layers is None:
            sys.exit("The longest sample does not fit on one rank, so no packing loop can run. Raise the limit.")
        kinds = {"packing, never recomputing": Packing(self.room(0))}
        if layers:
            kinds = {
                f"packing, always recomputing {layers} layers": Packing(self.room(layers), layers),
                "packing, recomputing them in over-long passes": Packing(self.room(0), layers, self.room(0)),
            }
        count = 1 + np.searchsorted(np.cumsum([self.grids[ids].sum() for ids in self.steps]), TUNING_TOKENS)
        loops = {}
        for name, largest in kinds.items():
            tries = [largest, *(replace(largest, cap=cap) for cap in CAPS if cap < largest.cap)]
            best = min(tries, key=lambda settings: self.packing(settings, count)[2])  # CPU time is the steadier
            loops[f"{name}, cap {best.cap:,}"] = partial(self.packing, best)
        return loops

    def bucket(self, step_seconds):
        costs = replace(self.profile.costs, capacity={1: (self.room(LAYERS),) * (LAYERS + 1)})
        plans = baselines.best_bucket_parallel(self.grids, costs, RANKS, seed=self.seed, step_seconds=step_seconds)
        ids = [[index for one in plan.placements for index in one.sample_ids] for plan in plans]
        own = [[(one.sample_ids, LAYERS) for one in plan.of_rank(dist.get_rank())] for plan in plans]
        return partial(self.looped, list(zip(ids, own, strict=True)))


def measure(title, workload, options):
    bench = Bench(workload, options.seed, options.cache)
    costs, grids = bench.profile.costs, bench.grids
    # What a step costs with no sample in it: a filler, the reduction and the optimizer.
    filler_s = costs.plain.pass_seconds
    step_s = max(0.0, np.median([bench.looped([([], [])] * 5)[1] / 5 for _ in range(3)]) - filler_s)
    loops = bench.packing_loops()
    ways = ({BUCKET: bench.bucket(step_s)} if "bucket" in options.parts else {}) | loops
    ways[OURS] = partial(bench.trainer, OURS, costs)
    # An ablation that makes the same plans as an earlier way is that way, and is not run again.
    named, twins = {bench.planned(costs): OURS}, {}
    for name, (size, layers) in ABLATIONS.items() if "ablation" in options.parts else ():
        held, _ = baselines.best_fixed(bench.steps, grids, costs, RANKS, one_size=size, one_recomputation=layers)
        if (twin := named.setdefault(bench.planned(held), name)) == name:
            ways[name] = partial(bench.trainer, name, held)
        else:
            twins[name] = twin

    bench.trainer(OURS, costs, AUDITED_STEPS)  # a run checks the user's loop once, in its first steps
    rounds = {name: [] for name in ways}
    for number in range(options.rounds):
        for name in list(ways)[:: -1 if number % 2 else 1]:  # back and forth, so that drift favours none
            if name != BUCKET or number % 2 == 0:  # the slowest way by far, and no close call
                rounds[name].append(ways[name]())
    losses = np.array([each for name in ways if name != BUCKET for each, _, _ in rounds[name]])
    if (error := np.abs(losses / losses[0] - 1).max()) > LOSS_TOLERANCE:
        sys.exit(f"The ways' losses differ by {error:.1e}:\n{losses}")
    if dist.get_rank():
        return

    seconds = {name: np.array([wall for _, wall, _ in rounds[name]]) for name in ways}
    best = min(loops, key=lambda name: np.median(seconds[name]))
    work = flops(grids[:, 0], bench.config)
    outweighed = sum(work[ids].max() > work[ids].sum() / RANKS for ids in bench.steps)
    print(
        f"\n{title}: {workload.limit_mb} MB, {grids.sum():,} tokens, {grids.max():,} the longest sample. "
        f"One sample outweighs a rank's share in {outweighed} of {len(bench.steps)} steps.\n"
        f"Without recomputation, a pass holds {costs.capacity[1][0]:,} tokens, and a loop's {bench.room(0):,}. "
        f"The loss falls from {losses[0, 0]:.3f} to {losses[0, -1]:.3f}, the same in all ways within {error:.0e}.\n\n"
        "| Way | Steps | Seconds | CPU seconds | To the best packing loop (range over rounds) | Simulator's error | "
        "Sizes | Recomputed |\n" + "|---" * 8 + "|"
    )
    for name in ways:
        wall, ratios = np.median(seconds[name]), seconds[best][:: 2 if name == BUCKET else 1] / seconds[name]
        cells = [name, len(rounds[name][0][0]), f"{wall:.2f}", f"{np.median([cpu for *_, cpu in rounds[name]]):.2f}"]
        cells += [f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})", "", "", ""]
        if plans := bench.plans.get(name):
            predicted = simulate(plans, grids, costs, step_seconds=step_s, filler_seconds=filler_s).seconds
            passes = [(len(one.ranks), one.recomputed_layers) for plan in plans for one in plan.placements]
            chosen = (", ".join(map(str, sorted(set(column)))) for column in zip(*passes, strict=True))
            cells[-3:] = f"{predicted / wall - 1:+.1%}", *chosen
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print()
    if BUCKET in ways:
        print(f"DCP is {np.median(seconds[BUCKET] / seconds[OURS][::2]):.2f} times as fast as {BUCKET}.")
    for name, twin in twins.items():
        print(f'"{name}" makes the same plans as "{twin}".', flush=True)


def main():
    parts = ("bucket", "ablation")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts, help="besides DCP and the packing loops")
    parser.add_argument("--limit", type=int, dest="limit_mb", metavar="MB", help="in place of each workload's own")
    parser.add_argument("--samples", type=int, help="in place of each workload's own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cache:
        dist.init_process_group("gloo")
        changes = {name: value for name in ("limit_mb", "samples") if (value := getattr(options, name))}
        for title in options.workloads:
            measure(title, replace(WORKLOADS[title], **changes), options)
        return dist.destroy_process_group()
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as cache_dir:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*launcher, *sys.argv, "--cache", cache_dir], env=environment, check=True)


if __name__ == "__main__":
    main()
