"""The fitted tree, which says whether a slowdown is in computation, in communication or in both.

tree.json is written by benchmarks/fit_tree.py. The tree chooses a class, and never a rank.
"""

import functools
import json
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from ._drag import LASTING_S, Drag
from ._lateness import Lateness
from ._statistics import covering
from ._view import latest


class Features(NamedTuple):
    late_share: float  # of step time lost to the latest rank; 0 if none is late
    transfer_share: float  # of step time lost to slow transfers; 0 if none is slow
    late_part: float  # the first, as a part of the two together
    transfer_ratio: float  # of the slow transfer's time to the usual; 1 if none is slow
    p: float  # CCL-D's (Tmax - Tmin) / (Tmax - Tbase): near 1 where one rank waits less, near 0 where all wait alike


_QUESTIONS = {
    "late_share": "Does a late rank cost more than {limit:.1%} of step time? {answer}: {value:.1%}.",
    "transfer_share": "Do slow transfers cost more than {limit:.1%} of step time? {answer}: {value:.1%}.",
    "late_part": "Is more than {limit:.0%} of the loss a late rank's? {answer}: {value:.0%}.",
    "transfer_ratio": "Do transfers take more than {limit:.2f} times as long as usual? {answer}: {value:.2f}.",
    "p": "Is P, the part of the extra wait that some rank is spared, above {limit:.2f}? {answer}: {value:.2f}.",
}


def features(late: Lateness | None, drag: Drag | None) -> Features:
    late_share, transfer_share = late.cost if late else 0.0, drag.cost if drag else 0.0
    ratio, p = drag.ratio if drag else 1.0, 1.0 if late else 0.0
    communicator = (drag and drag.communicator) or (late and late.communicator)
    if communicator and communicator.history.stretches:
        stretches = latest(communicator, covering(communicator.history.elapsed[:, 0], LASTING_S))
        longest, shortest = stretches.longest_s.sum(), stretches.shortest_s.sum()
        # A link that was slow from the start has no past to give Tbase.
        base = min(stretches.usual_s.sum(), shortest / ratio)
        p = float(np.clip((longest - shortest) / (longest - base), 0, 1)) if longest > base else p
    return Features(late_share, transfer_share, late_share / max(late_share + transfer_share, 1e-9), ratio, p)


def classify(values: Features) -> tuple[str, list[str]]:
    """The class, and the questions that led to it."""
    node, path = _root(), []
    while "class" not in node:
        value = getattr(values, node["feature"])
        above = value > node["threshold"]
        answer = "Yes" if above else "No"
        path.append(_QUESTIONS[node["feature"]].format(limit=node["threshold"], answer=answer, value=value))
        node = node["above" if above else "below"]
    return node["class"], path


@functools.cache
def _root() -> Any:
    return json.loads(resources.files(__package__).joinpath("tree.json").read_text())["root"]
