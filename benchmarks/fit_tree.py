"""Fits the tree that tells slow computation from slow communication and from both, and writes it as JSON.

It learns from the real runs in recordings/ and from simulated jobs. One seed gives one tree.

Example: .venv/bin/python benchmarks/fit_tree.py --check
"""

import argparse
import json
import random
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from ccld_analyzer.diagnosis.slow import tree as slow_tree
from ccld_analyzer.diagnosis.slow.measures.view import View
from ccld_analyzer.diagnosis.slow.rules import find_symptoms
from ccld_analyzer.state.job import Job
from support import paces
from support.slowdowns import recordings

RECORDINGS = Path(__file__).parent / "recordings"
TREE = Path(slow_tree.__file__).with_name("tree.json")
DEPTH = 3
# A leaf stands for at least this share of all runs, so that no single run makes a rule.
LEAST_LEAF = 0.02
PRUNING = 0.005
SIMULATED = ("straggler", "loader", "throttled", "link", "nvlink", "mixed", "mixed")
MAX_RANKS = 64
# Well above those that benchmarks/simulated_slowdowns.py scores.
FIRST_SEED = 1_000_000
# Until both halves of a mixed fault have shown, it rightly looks like one of them.
SETTLED_S, SETTLED_STEPS = 14.0, 20


class Run(NamedTuple):
    source: str
    kind: str
    samples: list[slow_tree.Features]


def samples(states: Iterable[tuple[float, Job]], since: float) -> list[slow_tree.Features]:
    """At each moment at which the engine would ask the tree."""
    found = []
    for now, job in states:
        if now >= since:
            symptoms = find_symptoms(View(job, now, {}))
            if symptoms.stragglers or symptoms.bottleneck:
                late = max(symptoms.stragglers, key=lambda late: late.cost, default=None)
                found.append(slow_tree.features(late, symptoms.bottleneck))
    return found


def real_runs() -> Iterator[Run]:
    for path in sorted(RECORDINGS.glob("*.xz")):
        recording = recordings.load(path)
        if recording.truth.cause in ("straggler", "link"):
            states = ((now, job) for now, job, _ in recordings.replay(recording))
            settled_s = SETTLED_S if recording.truth.kind == "mixed_slow" else 0
            yield Run("real", recording.truth.kind, samples(states, recording.truth.onset + settled_s))


def simulated_runs(seed: int, count: int) -> Iterator[Run]:
    rng = random.Random(seed)
    for place in range(count):
        scenario = paces.draw(FIRST_SEED + rng.getrandbits(30), SIMULATED[place % len(SIMULATED)], MAX_RANKS)
        settled_s = max(SETTLED_S, SETTLED_STEPS * paces.watching.slowed_step_s(scenario))
        since = scenario.truth.onset_s + settled_s
        yield Run("simulated", scenario.truth.kind, samples(paces.run(scenario, since + settled_s), since))


def fit(runs: list[Run], seed: int) -> dict:
    """Real and simulated runs weigh the same in all, and each run the same whatever its length."""
    runs = [run for run in runs if run.samples]
    sources = Counter(run.source for run in runs)
    rows = [(sample, run.kind, 1 / sources[run.source] / len(run.samples)) for run in runs for sample in run.samples]
    features, kinds, weights = map(np.array, zip(*rows, strict=True))
    model = DecisionTreeClassifier(
        max_depth=DEPTH, min_weight_fraction_leaf=LEAST_LEAF, ccp_alpha=PRUNING, random_state=seed
    )
    model.fit(features.round(4), kinds, sample_weight=weights)
    fitted_on = {"seed": seed, "runs": dict(sources), "samples": len(rows)}
    return {"features": list(slow_tree.Features._fields), "fitted_on": fitted_on, "root": node(model, 0)}


def node(model: DecisionTreeClassifier, place: int) -> dict:
    tree = model.tree_
    if tree.children_left[place] < 0:
        return {"class": str(model.classes_[tree.value[place].argmax()])}
    below, above = (node(model, children[place]) for children in (tree.children_left, tree.children_right))
    question = {
        "feature": slow_tree.Features._fields[tree.feature[place]],
        "threshold": round(tree.threshold[place], 3),
    }
    return below if below == above else question | {"below": below, "above": above}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--simulated", type=int, default=140, metavar="JOBS")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if the shipped tree differs")
    options = parser.parse_args()
    runs = [*real_runs(), *simulated_runs(options.seed, options.simulated)]
    text = json.dumps(fit(runs, options.seed), indent=2) + "\n"
    print(text, end="")
    if options.check:
        return int(text != TREE.read_text())
    TREE.write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
