"""Simulated jobs through the analyzer: does it keep quiet about healthy ones, and is it right about slowed ones?

Examples: .venv/bin/python benchmarks/simulated_slowdowns.py healthy --hours 1
          .venv/bin/python benchmarks/simulated_slowdowns.py faults --seeds 110
"""

import argparse
import math
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from ccld_analyzer.schema.report import Diagnosis
from support.paces import FAULTS, Outcome, Scenario, draw, draw_noise, judge, watch
from support.paces.watching import slowed_step_s

RIGHT_TARGET = 0.95
STEP_S = 1.0, 5.0
LONGEST_JOB_S = 3600.0
GRID = 8  # shards, and stages
RANKS_SHOWN = 8


def healthy_jobs(ranks: int, count: int, seed: int) -> Iterator[Scenario]:
    for place in range(count):
        rng = random.Random(f"{seed} {place}")
        shape = (
            {"data": ranks, "buckets": rng.randint(1, 30)},
            {"data": ranks, "layers": rng.randint(4, 60)},
            {"tensor": GRID, "data": ranks // GRID**2, "stages": GRID, "microbatches": 32, "norm": True},
            {"tensor": GRID, "data": ranks // GRID, "buckets": rng.randint(1, 30)},
        )[place % 4]
        step_s = rng.uniform(*STEP_S)
        yield Scenario(
            seed=rng.getrandbits(32),
            step_s=step_s,
            tensor_operations=4 * rng.randint(16, 200),
            data_share=rng.uniform(0.03, 0.15 if "stages" in shape else 0.4),
            flows=True,
            noise=draw_noise(rng, ranks, step_s, chance=1),
            **shape,
        )


def healthy(options: argparse.Namespace) -> bool:
    count = 4 * math.ceil(options.hours * 3600 / LONGEST_JOB_S / 4)
    alarms, infos, reviews, seconds = 0, Counter(), 0, 0.0
    for place, scenario in enumerate(healthy_jobs(options.ranks, count, options.seed)):
        print(f"Job {place + 1} of {count}: {scenario.label}", flush=True)
        seen = set()
        for now, diagnoses in watch(scenario, options.hours * 3600 / count):
            reviews += 1
            for diagnosis in diagnoses:
                if (key := (diagnosis.id, diagnosis.detected_at, diagnosis.severity == "info")) in seen:
                    continue
                seen.add(key)
                if diagnosis.severity == "info":
                    infos[f"{diagnosis.kind}/{diagnosis.cause}"] += 1
                else:
                    alarms += 1
                    print(f"  at {now:.0f} s, {diagnosis.severity} {brief(diagnosis)}: {diagnosis.summary}", flush=True)
        seconds += now
    for name, times in infos.most_common():
        print(f"info {name}: {times}")
    print(
        f"{seconds / 3600:.2f} simulated hours of {options.ranks} ranks, {reviews} reviews: {alarms} above info, "
        f"{infos.total()} info, in {time.process_time():.0f} CPU-seconds"
    )
    return not alarms


def faults(options: argparse.Namespace) -> bool:
    by_kind = defaultdict(list)
    for seed in range(options.first, options.first + options.seeds):
        scenario = draw(seed, options.kind, options.most_ranks)
        outcome, truth = judge(scenario), scenario.truth
        by_kind[scenario.fault.kind].append((scenario, outcome))
        if not outcome.right or outcome.wronged or outcome.verdict.cause != truth.cause:
            got = "; ".join(map(brief, outcome.standing)) or "nothing"
            print(
                f"Seed {seed}: {scenario.label}, costing {truth.slowdown:.0%}: wanted {truth.kind}/{truth.cause} "
                f"{named(truth.culprits, truth.suspects or ())}; got {got}"
                + f"; wronged {some(outcome.wronged)}"
                * bool(outcome.wronged),
                flush=True,
            )
    everything = [result for results in by_kind.values() for result in results]
    print(f"\n{'':44}{'to the verdict: median, worst':>32}{'error of slowdown':>20}")
    print(f"{'kind':16}{'jobs':>6}{'right':>6}{'cause':>6}{'innocent':>10}{'steps':>16}{'seconds':>16}{'points':>20}")
    for kind, results in (*((kind, by_kind[kind]) for kind in FAULTS if kind in by_kind), ("all", everything)):
        print(row(kind, results))
    outcomes = [outcome for _, outcome in everything]
    return statistics.mean(one.right for one in outcomes) >= RIGHT_TARGET and not any(one.wronged for one in outcomes)


def row(kind: str, results: list[tuple[Scenario, Outcome]]) -> str:
    right = [(scenario, outcome) for scenario, outcome in results if outcome.right]
    causes = sum(outcome.verdict.cause == scenario.truth.cause for scenario, outcome in right)
    innocent = sum(bool(outcome.wronged) for _, outcome in results)
    steps = spread([outcome.seconds / slowed_step_s(scenario) for scenario, outcome in right])
    seconds = spread([outcome.seconds for _, outcome in right])
    errors = spread([100 * abs(outcome.verdict.slowdown - scenario.truth.slowdown) for scenario, outcome in right])
    return f"{kind:16}{len(results):6}{len(right):6}{causes:6}{innocent:10}{steps:>16}{seconds:>16}{errors:>20}"


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f}, {max(values):.1f}" if values else "-"


def brief(diagnosis: Diagnosis) -> str:
    sides = ([one.rank for one in side] for side in (diagnosis.culprits, diagnosis.suspects))
    return f"{diagnosis.kind}/{diagnosis.cause} {named(*sides)}"


def named(culprits, suspects) -> str:
    sides = {"culprits": culprits, "suspects": suspects}
    return " ".join(f"{side} {some(ranks)}" for side, ranks in sides.items() if ranks) or "nobody"


def some(ranks) -> str:
    return ",".join(map(str, sorted(ranks)[:RANKS_SHOWN])) + f"... ({len(ranks)})" * (len(ranks) > RANKS_SHOWN)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    quiet = commands.add_parser("healthy", help="noisy DDP, FSDP and grid jobs; exits 1 on anything above info")
    quiet.add_argument("--hours", type=float, default=24, help="simulated, over all jobs")
    quiet.add_argument("--ranks", type=int, default=1024, help=f"a multiple of {GRID**2}")
    quiet.add_argument("--seed", type=int, default=0)
    quiet.set_defaults(command=healthy)
    slowed = commands.add_parser("faults", help="a drawn job and fault for each seed; exits 1 below the targets")
    slowed.add_argument("--seeds", type=int, default=10 * len(FAULTS), help="how many")
    slowed.add_argument("--first", type=int, default=0, help="the first seed")
    slowed.add_argument("--kind", choices=FAULTS, help="only this one")
    slowed.add_argument("--most-ranks", type=int, default=4096, help="at least 32")
    slowed.set_defaults(command=faults)
    options = parser.parse_args()
    if options.command is healthy and not (
        0 < options.hours < math.inf and options.ranks > 0 == options.ranks % GRID**2
    ):
        parser.error(f"--hours must be positive, and --ranks a multiple of {GRID**2}")
    if options.command is faults and (options.seeds < 1 or options.first < 0 or options.most_ranks < 32):
        parser.error("--seeds must be at least 1, --first at least 0, and --most-ranks at least 32")
    return int(not options.command(options))


if __name__ == "__main__":
    sys.exit(main())
