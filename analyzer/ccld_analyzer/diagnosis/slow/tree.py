"""The fitted decision tree, which classes a slowdown as computation, communication or both. It never picks a rank.

benchmarks/fit_tree.py writes tree.json.
"""

import functools
import json
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from .measures.bottleneck import BOTTLENECK_S, Bottleneck
from .measures.lateness import Lateness
from .measures.statistics import covering
from .measures.view import latest


class Features(NamedTuple):
    late_share: float  # the share of step time lost to the latest rank; 0 if none is late
    transfer_share: float  # the share of step time lost to slow transfers; 0 if none is slow
    late_part: float  # `late_share` over the sum of both shares
    transfer_ratio: float  # the slow transfer's time over the usual time; 1 if none is slow
    p: float  # CCL-D's (Tmax - Tmin) / (Tmax - Tbase): near 1 where one rank waits less, near 0 where all wait alike


_QUESTIONS = {
    "late_share": "Does a late rank cost more than {limit:.1%} of step time? {answer}: {value:.1%}.",
    "transfer_share": "Do slow transfers cost more than {limit:.1%} of step time? {answer}: {value:.1%}.",
    "late_part": "Does a late rank cause more than {limit:.0%} of the lost time? {answer}: {value:.0%}.",
    "transfer_ratio": "Do transfers take more than {limit:.2f} times as long as usual? {answer}: {value:.2f} times.",
    "p": "Is CCL-D's score P, high if one rank waits less than the rest, above {limit:.0%}? {answer}: {value:.0%}.",
}


def features(late: Lateness | None, slow: Bottleneck | None) -> Features:
    late_share, transfer_share = late.cost if late else 0.0, slow.cost if slow else 0.0
    ratio, p = slow.ratio if slow else 1.0, 1.0 if late else 0.0
    communicator = (slow and slow.communicator) or (late and late.communicator)
    if communicator and communicator.history.windows:
        windows = latest(communicator, covering(communicator.history.elapsed[:, 0], BOTTLENECK_S))
        longest, shortest = windows.longest_s.sum(), windows.shortest_s.sum()
        # A link that was slow from the start has no past to give Tbase.
        base = min(windows.usual_s.sum(), shortest / ratio)
        p = float(np.clip((longest - shortest) / (longest - base), 0, 1)) if longest > base else p
    return Features(late_share, transfer_share, late_share / max(late_share + transfer_share, 1e-9), ratio, p)


def classify(values: Features) -> tuple[str, list[str]]:
    """Return the slowdown's class, and the questions and answers that led to it."""
    node, path = _root(), []
    while "class" not in node:
        value = getattr(values, node["feature"])
        above = value > node["threshold"]
        answer = "Yes" if above else "No"
        path.append(_QUESTIONS[node["feature"]].format(limit=node["threshold"], answer=answer, value=value))
        node = node["above" if above else "below"]
    score = f"CCL-D's score P is {values.p:.0%}, where 100% points to a late rank and 0% to a slow network."
    path[-1] += f" So the class is {node['class']}. {score}"
    return node["class"], path


@functools.cache
def _root() -> Any:
    return json.loads(resources.files(__package__).joinpath("tree.json").read_text())["root"]
