"""Simulated jobs through the analyzer: does it keep quiet about healthy ones, and is it right about slowed ones?

Examples: .venv/bin/python benchmarks/simulated_slowdowns.py healthy --hours 20
          .venv/bin/python benchmarks/simulated_slowdowns.py faults --seeds 110
"""

import argparse
import itertools
import math
import multiprocessing
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ccld_analyzer.schema.report import Diagnosis
from support.paces import FAULTS, Outcome, Scenario, draw, draw_healthy, judge, watch
from support.paces.watching import slowed_step_s

RIGHT_TARGET = 0.95
RANKS_SHOWN = 8
# A healthy job runs for this many steps, which brings each occasional event at least once.
STEPS, SHORTEST_JOB_S = 600, 300.0
STEP_BANDS_S = 1, 10, 60, math.inf


class Watched(NamedTuple):
    scenario: Scenario
    seconds: float
    reviews: int
    alarms: list[str]
    infos: Counter[str]


def healthy_jobs(options: argparse.Namespace) -> Iterator[tuple[Scenario, float]]:
    left_s, seeds = options.hours * 3600, itertools.count(options.first)
    while left_s > 0:
        scenario = draw_healthy(next(seeds), options.spread, options.most_ranks)
        seconds = min(max(STEPS * scenario.step_s, SHORTEST_JOB_S), left_s)
        left_s -= seconds
        yield scenario, seconds


def watch_healthy(job: tuple[Scenario, float]) -> Watched:
    (scenario, seconds), alarms, infos, reviews = job, {}, {}, 0
    for now, diagnoses in watch(scenario, seconds):
        reviews += 1
        for one in diagnoses:
            key = one.id, one.detected_at
            if one.severity == "info" and not one.culprits:
                infos[key] = f"{one.kind}/{one.cause}"
            elif key not in alarms:
                alarms[key] = f"at {now:.0f} s, {one.severity} {brief(one)}: {one.summary}"
    return Watched(scenario, now, reviews, list(alarms.values()), Counter(infos.values()))


def healthy(options: argparse.Namespace) -> bool:
    jobs = []
    with multiprocessing.Pool(options.workers) as pool:
        for job in pool.imap_unordered(watch_healthy, healthy_jobs(options)):
            jobs.append(job)
            print(f"Seed {job.scenario.seed}: {job.scenario.label}", *job.alarms, sep="\n  ALARM ", flush=True)
    print(f"\n{'steps under':>12}{'jobs':>6}{'hours':>8}{'reviews':>9}{'alarms':>8}{'info':>6}")
    for least_s, most_s in itertools.pairwise((0, *STEP_BANDS_S)):
        print(band(f"{most_s} s", [job for job in jobs if least_s <= job.scenario.step_s < most_s]))
    print(band("all", jobs))
    for name, times in sum((job.infos for job in jobs), Counter()).most_common():
        print(f"info {name}: {times}")
    return not any(job.alarms for job in jobs)


def band(name: str, jobs: list[Watched]) -> str:
    hours, reviews = sum(job.seconds for job in jobs) / 3600, sum(job.reviews for job in jobs)
    alarms, infos = sum(len(job.alarms) for job in jobs), sum(job.infos.total() for job in jobs)
    return f"{name:>12}{len(jobs):6}{hours:8.1f}{reviews:9}{alarms:8}{infos:6}"


def faults(options: argparse.Namespace) -> bool:
    by_kind = defaultdict(list)
    for seed in range(options.first, options.first + options.seeds):
        scenario = draw(seed, options.kind, options.most_ranks)
        if options.spread is not None:
            scenario = replace(scenario, noise=replace(scenario.noise, spread=options.spread))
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
    quiet = commands.add_parser("healthy", help="a drawn job for each seed; exits 1 on a warning or any culprit")
    quiet.add_argument("--hours", type=float, default=1000, help="simulated, over all jobs")
    quiet.add_argument("--spread", type=float, default=0.03, help="the deviation of the GPUs' speeds")
    quiet.add_argument("--workers", type=int, default=2, help="processes")
    quiet.set_defaults(command=healthy)
    slowed = commands.add_parser("faults", help="a drawn job and fault for each seed; exits 1 below the targets")
    slowed.add_argument("--seeds", type=int, default=10 * len(FAULTS), help="how many")
    slowed.add_argument("--kind", choices=FAULTS, help="only this one")
    slowed.add_argument("--spread", type=float, help="the deviation of the GPUs' speeds; by default, up to 0.01")
    slowed.set_defaults(command=faults)
    for command, most_ranks in ((quiet, 1024), (slowed, 4096)):
        command.add_argument("--first", type=int, default=0, help="the first seed")
        command.add_argument("--most-ranks", type=int, default=most_ranks, help="at least 32")
    options = parser.parse_args()
    if options.first < 0 or options.most_ranks < 32 or not 0 <= (options.spread or 0) < 1:
        parser.error("--first must be at least 0, --most-ranks at least 32, and --spread between 0 and 1")
    if options.command is healthy and not (0 < options.hours < math.inf and options.workers > 0):
        parser.error("--hours and --workers must be positive")
    if options.command is faults and options.seeds < 1:
        parser.error("--seeds must be at least 1")
    return int(not options.command(options))


if __name__ == "__main__":
    sys.exit(main())
