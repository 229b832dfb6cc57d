"""The DCP planner against its baselines on simulated ranks, and the time that planning takes.

Every figure but the planner's CPU time follows from the constants in dcp/workloads.py and the seed.
Run it with: .venv/bin/python benchmarks/dcp_simulated.py
"""

import argparse
import time

from dcp import baselines
from dcp.simulator import bound, simulate
from dcp.workloads import NODE_RANKS, WORKLOADS

from ccld_dcp._data.order import draw_steps

MILLION = 1_000_000
# Ranks, and tokens in a step.
SETTINGS = {"32x4M": (32, 4 * MILLION), "32x16M": (32, 16 * MILLION), "128x16M": (128, 16 * MILLION)}
PLANNED_RANKS, PLANNED_STEPS = 1024, 3
# Tokens in a step, and the largest parallel size. At 16M, the longest sample on one node would outlast the step.
PLANNED_SETTINGS = ((128 * MILLION, NODE_RANKS), (16 * MILLION, 32))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(title, *cells):
    print(f"\n{title}\n")
    print_row(*cells)
    print("|---" * len(cells) + "|")


def compare(name, ranks, tokens_per_step, lockstep, options):
    grids, costs = WORKLOADS[name].data(options.tokens), WORKLOADS[name].costs(options.largest_size)
    steps = draw_steps(grids.prod(axis=1), tokens_per_step, options.seed)

    def fixed(**choices):
        return simulate(baselines.best_fixed(steps, grids, costs, ranks, lockstep=lockstep, **choices)[1], grids, costs)

    def better_bucket(doubling):
        runs = (
            baselines.bucket_parallel(grids, costs, ranks, trimmed=trimmed, doubling=doubling, seed=options.seed)
            for trimmed in (False, True)
        )
        return min(simulate(plans, grids, costs).seconds for plans in runs)

    ours = simulate(baselines.dcp(steps, grids, costs, ranks, lockstep=lockstep), grids, costs)
    neither = fixed(one_size=True, one_recomputation=True)
    sizing, packing = fixed(one_size=False, one_recomputation=True), fixed(one_size=True, one_recomputation=False)
    published, any_batch = better_bucket(doubling=True), better_bucket(doubling=False)
    least = sum(bound(grids[ids], costs, ranks) for ids in steps)
    worst_step = min(theirs / own for theirs, own in zip(packing.step_seconds, ours.step_seconds, strict=True))
    print_row(
        *(name, ranks, f"{tokens_per_step // MILLION}M", f"{ours.idle_share:.2%}", f"{ours.seconds / least - 1:.2%}"),
        *(f"{neither.seconds / each.seconds:.2f}x" for each in (sizing, packing, ours)),
        f"{packing.seconds / ours.seconds:.2f}x ({worst_step:.2f}x)",
        *(f"{published / ours.seconds:.2f}x", f"{any_batch / ours.seconds:.2f}x"),
    )


def time_planning(name, tokens_per_step, largest_size, seed):
    grids, costs = WORKLOADS[name].data(tokens_per_step * (PLANNED_STEPS + 1)), WORKLOADS[name].costs(largest_size)
    steps = draw_steps(grids.prod(axis=1), tokens_per_step, seed)[:PLANNED_STEPS]
    cells = []
    for lockstep in False, True:
        planning = running = 0.0
        for ids in steps:
            began = time.process_time()
            plans = baselines.dcp([ids], grids, costs, PLANNED_RANKS, lockstep=lockstep)
            planning += time.process_time() - began
            running += simulate(plans, grids, costs).seconds
        cells.append(f"{planning / len(steps):.2f} s of {running / len(steps):.2f} s, {planning / running:.1%}")
    print_row(name, f"{tokens_per_step // MILLION}M", largest_size, f"{sum(map(len, steps)) // len(steps):,}", *cells)


def main() -> None:
    parts = ("free", "lockstep", "planning")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    parser.add_argument("--tokens", type=int, default=512 * MILLION, help="in each data set")
    parser.add_argument("--largest-size", type=int, default=NODE_RANKS, help="the largest parallel size")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for part, title in ("free", "each rank at its own pace"), ("lockstep", "in lockstep"):
        if part in options.parts:
            print_head(
                f"Simulated, {title}. Ratios are speeds. The first three are to packing at the best fixed parallel "
                "size and recomputation. The fourth is to packing that recomputes what each pass needs.",
                *("Workload", "Ranks", "Step", "Idle", "Over the bound", "Sizes alone", "Recomputation alone", "Both"),
                *("To packing (worst step)", "To bucket", "To bucket, any batch size"),
            )
            for name in options.workloads:
                for ranks, tokens_per_step in map(SETTINGS.get, options.settings):
                    compare(name, ranks, tokens_per_step, part == "lockstep", options)
    if "planning" in options.parts:
        print_head(
            f"CPU time to plan a step for {PLANNED_RANKS:,} ranks, and its share of the step's simulated time.",
            *("Workload", "Step", "Largest size", "Samples", "Own pace", "Lockstep"),
        )
        for name in options.workloads:
            for tokens_per_step, largest_size in PLANNED_SETTINGS:
                time_planning(name, tokens_per_step, largest_size, options.seed)


if __name__ == "__main__":
    main()
