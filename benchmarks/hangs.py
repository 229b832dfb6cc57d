"""Real faulty jobs, one at a time, at default settings: is the verdict right, is it soon, and is anyone wronged?

Run it on an idle machine: .venv/bin/python benchmarks/hangs.py
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from support.faults.catalogue import FAULTS
from support.faults.trial import Case, Trial
from support.faults.watch import Watch
from support.lab import Cluster, Lab
from support.system import network

RIGHT_TARGET = 0.98
PROMPT_TARGET_S, OTHER_TARGET_S = 3, 10
PATIENCE_S = 20
LOOK_EVERY_S = 0.05
# Each of torchrun's ranks imports torch for itself, which takes longer than the rest of a run.
LAUNCHED_SHARE, MOST_LAUNCHED_RANKS = 0.25, 4


@dataclass(frozen=True)
class Result:
    case: Case
    right: bool
    innocent: bool
    seconds: float | None
    story: str

    @property
    def target_s(self) -> int:
        prompt = all(kind.endswith(("_mismatch", "/exited")) for kind in self.case.fault.kinds)
        return PROMPT_TARGET_S if prompt else OTHER_TARGET_S

    @property
    def in_time(self) -> bool:
        return self.seconds is not None and self.seconds <= self.target_s


def draw(names: list[str], runs: int, seed: int) -> list[Case]:
    """The faults take turns. The layout, the faulty rank and the launcher are drawn."""
    chance = random.Random(seed)
    turns = list(itertools.islice(itertools.cycle(names), runs))
    launchable = [turn for turn, name in enumerate(turns) if not FAULTS[name].sabotage]
    chance.shuffle(launchable)
    # A launcher matters most when a rank dies, so every second exit gets one first.
    launchable.sort(key=lambda turn: not (turn // len(names) % 2 and "not_entered/exited" in FAULTS[turns[turn]].kinds))
    launched = launchable[: round(runs * LAUNCHED_SHARE)]
    cases = []
    for turn, name in enumerate(turns):
        fitting = [each for each in FAULTS[name].layouts if turn not in launched or each.size <= MOST_LAUNCHED_RANKS]
        layout = chance.choice(fitting)
        cases.append(Case(name, layout, chance.randrange(layout.size), turn in launched))
    return cases


@contextlib.contextmanager
def new_lab() -> Iterator[Lab]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(Path(folder))) as lab:
        yield lab


def measure(case: Case, cluster: Cluster, pace_s: float) -> Result:
    with new_lab() as lab:
        trial = Trial(case, lab, cluster, PACE_S=pace_s).run(PATIENCE_S)
        return Result(case, trial.right, bool(trial.innocent), trial.seconds, str(trial))


def row(label: str, results: list[Result]) -> str:
    times = [result.seconds for result in results if result.seconds is not None]
    counts = len(results), sum(result.right for result in results), sum(result.innocent for result in results)
    figures = [f"{pick(times):.1f} s" if times else "" for pick in (statistics.median, max)]
    return "| " + " | ".join([label, *map(str, counts), *figures]) + " |"


def report(results: list[Result]) -> bool:
    """Returns whether every target is met."""
    print("| Fault | Verdict | Runs | Right | Innocent culprit | Median | Slowest |\n|---|---|---|---|---|---|---|")
    for name, fault in FAULTS.items():
        if of_kind := [result for result in results if result.case.name == name]:
            print(row(f"{name.replace('_', ' ')} | " + " or ".join(f"`{kind}`" for kind in fault.kinds), of_kind))
    print(row("all | ", results))

    right, innocent = sum(result.right for result in results), sum(result.innocent for result in results)
    targets = [
        (f"right in at least {RIGHT_TARGET:.0%}", f"{right} of {len(results)}", right >= RIGHT_TARGET * len(results)),
        ("no innocent culprit at any moment", f"{innocent} runs had one", not innocent),
    ]
    for target_s, what in ((PROMPT_TARGET_S, "a mismatch or an exit"), (OTHER_TARGET_S, "any other hang")):
        due = [result.in_time for result in results if result.target_s == target_s]
        targets.append((f"{what} named within {target_s} s", f"{sum(due)} of {len(due)}", all(due)))
    print("\n| Target | Measured | Met |\n|---|---|---|")
    for target, measured, met in targets:
        print(f"| {target} | {measured} | {'yes' if met else 'no'} |")

    sizes = [result.case.layout.size for result in results]
    launched = sum(result.case.launched for result in results)
    print(f"\nJobs had {min(sizes)} to {max(sizes)} ranks, and {launched} ran under `ccld run -- torchrun`.")
    for result in results:
        if not result.right or result.innocent or not result.in_time:
            print(f"\nMissed:\n```\n{result.story}\n```")
    return all(met for *_, met in targets)


def main() -> None:
    # all_stalled is due only after --hang-after, which is 300 s by default.
    names = [name for name, fault in FAULTS.items() if fault.needs != "hang_after"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, metavar="FAULT", help=f"of: {', '.join(names)}")
    parser.add_argument("--runs", type=int, help="jobs in all; by default two for each fault")
    parser.add_argument("--pace", type=float, default=0.05, metavar="SECONDS", help="each step's computation")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    names = options.only or names
    if reason := network.unavailable():
        print(f"Dead links are left out: {reason}", file=sys.stderr)
        names = [name for name in names if FAULTS[name].needs != "network"]
    cases = draw(names, 2 * len(names) if options.runs is None else options.runs, options.seed)
    if not cases:
        parser.error("there is nothing to run")
    Watch.look_every_s = LOOK_EVERY_S
    results = []
    with new_lab() as shared:
        cluster = Cluster(shared)
        for number, case in enumerate(cases, 1):
            results.append(result := measure(case, cluster, options.pace))
            outcome = f"{result.seconds:.1f} s" if result.right else "WRONG"
            print(f"{number}/{len(cases)} {case}: {outcome}", file=sys.stderr, flush=True)
    sys.exit(0 if report(results) else 1)


if __name__ == "__main__":
    main()
