"""The share of a step that one of 1,024 ranks spends on getting its plan, with the default of no DataLoader workers.

The trainer's own loader runs, with the real planner, and each step then sleeps for its planned time. The share is the
time that the training thread spent in the loader, over the steps' time. Building batches from samples is left out. A
long step sleeps for less, which can only raise the share. An epoch's first plan is always waited for. Its CPU time is
shown apart, and is what each step would pay without the planning processes, which need that share of a core.
Run it with: .venv/bin/python benchmarks/dcp_planning.py
"""

import argparse
import time

from dcp.workloads import NODE_RANKS, WORKLOADS

from ccld_dcp._data.layout import Layout
from ccld_dcp._data.loading import IndexedSteps, StepLoader
from ccld_dcp._data.order import draw_steps
from ccld_dcp._data.shards import Shard
from ccld_dcp._data.source import Source

RANKS, MILLION = 1024, 1_000_000
# Tokens in a step, and the largest parallel size. At 16M, the longest sample on one node would outlast the step.
SETTINGS = ((16 * MILLION, 32), (128 * MILLION, NODE_RANKS))
MAX_STEPS, MAX_SLEEP_S = 24, 2.0


class WithoutSamples(StepLoader):
    def _shard(self, draw, placement):
        grids = tuple(tuple(draw.grid_of(index).tolist()) for index in placement.sample_ids)
        return Shard(grids, len(placement.ranks), 0, placement.recomputed_layers, {}, 0)


def measure(workload, tokens_per_step, largest_size, lockstep, options):
    """Return the steps' planned seconds, and the wall and CPU seconds in the loader before each and after all."""
    grids = workload.data(tokens_per_step * (MAX_STEPS + 5))
    sample_ids = draw_steps(grids.prod(axis=1), tokens_per_step, options.seed)
    steps = IndexedSteps(Source(grids, Layout(), options.seed, 0), grids, sample_ids)
    filler = Shard(((1,) * grids.shape[1],), 1, 0, 0, {}, 0, filler=True)
    loader = WithoutSamples(workload.costs(largest_size), 0, RANKS, None, filler, True, lockstep)
    loads, planned, waited, computed = steps.read(loader, 0, workers=0, pinned=False), [], [], []
    while True:
        began, began_cpu = time.perf_counter(), time.thread_time()
        load = next(loads)  # this also frees the last plan
        waited.append(time.perf_counter() - began)
        computed.append(time.thread_time() - began_cpu)
        if len(planned) == MAX_STEPS or sum(min(each, MAX_SLEEP_S) for each in planned) >= options.seconds:
            loads.close()
            return planned, waited, computed
        planned.append(load.plan.seconds)
        time.sleep(min(planned[-1], MAX_SLEEP_S))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=6, help="of sleep in each row")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Workload | Step | Lockstep | Steps | Seconds a step | First plan, CPU | Later plans | Of that, CPU |")
    print("|---" * 8 + "|")
    worst = 0.0
    for name in options.workloads:
        for tokens_per_step, largest_size in SETTINGS:
            for lockstep in False, True:
                planned, waited, computed = measure(WORKLOADS[name], tokens_per_step, largest_size, lockstep, options)
                share, cpu_share = (sum(seconds[1:]) / sum(planned) for seconds in (waited, computed))
                worst = max(worst, share)
                print(
                    f"| {name} | {tokens_per_step // MILLION}M | {'yes' if lockstep else 'no'} | {len(planned)} "
                    f"| {sum(planned) / len(planned):.2f} | {computed[0] / planned[0]:.1%} "
                    f"| {share:.2%} | {cpu_share:.2%} |",
                    flush=True,
                )
    print(f"\nPlanning takes at most {worst:.2%} of a step. The target is 2%.")


if __name__ == "__main__":
    main()
