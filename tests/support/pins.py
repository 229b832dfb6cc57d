"""Pinned verdicts: the id, class, cause, remedy and ranks that each recording, seed, dump and log gives.

A test's own assertions say that a verdict is right. Its pin says that nothing else about the verdict has changed.
After a change that is meant to alter verdicts, run `pytest tests/unit --repin`, and read the diff.
"""

import functools
import itertools
import json

from support.paths import TESTS

FILE = TESTS / "unit/pinned_verdicts.json"
noted = []  # the running test's verdicts, as text


def note(diagnoses):
    """Add diagnoses, as models or as JSON, to those that are compared with the running test's pin."""
    for one in diagnoses:
        one = one if isinstance(one, dict) else one.model_dump(mode="json")
        named = [f"{side} {_ranges(one[side])}" for side in ("culprits", "suspects") if one[side]]
        noted.append(" ".join([one["id"], f"{one['class']}/{one['cause']}", one["remedy"], *named]))
    if not diagnoses:
        noted.append("no diagnosis")


@functools.cache
def load():
    return json.loads(FILE.read_text())


def save():
    lines = (f"{json.dumps(test)}: {json.dumps(verdicts)}" for test, verdicts in sorted(load().items()))
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _ranges(named):
    numbers = sorted(one["rank"] for one in named if one["rank"] is not None)
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return ",".join(spans + ["unknown"] * (len(named) - len(numbers)))
