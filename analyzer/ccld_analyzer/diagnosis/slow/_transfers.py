"""Where links keep no counters, as on NVLink: which communicators are slow, and what they share.

The last member to come to an operation waits for nobody, so its time is the transfer's. That is compared with like
operations in the communicator's own past, and in communicators of the same shape.
"""

from collections.abc import Hashable
from typing import NamedTuple

import networkx
import numpy as np

from ...state._job import Communicator, Rank
from .._case import LINES_OF_EVIDENCE
from .._finding import listed
from ._drag import KEY, LASTING_S, LEAST_COST, Drag
from ._statistics import Shares, lower_median, onset
from ._view import View, beginning, covering, delays, latest, ranks_of

# How many times slower. A GPU's transfer varies by half with the kernels beside it; gloo's depends on free cores.
_SLOWER_ON_GPU, _SLOWER_ON_HOST = 1.8, 6.0
# On the host, a smaller operation takes as long as its threads need to wake.
_LEAST_BYTES_ON_HOST = 1 << 18
_FEWEST_STRETCHES = 8
# Where no optimizer marks the steps, many stretches may be one step's luck. So it takes longer, or a larger ratio.
_UNMARKED = (12.0, 1.5), (40.0, 1.0)
_RANKS_CONSULTED = 8


class _Slow(NamedTuple):
    communicator: Communicator
    ratio: float
    cost: float
    stretches: int  # since it began
    reference: str


def find_slow_transfers(view: View) -> Drag | None:
    likes: dict[Hashable, list[Communicator]] = {}
    for one in view.fresh:
        # gloo's times say less than TCP's counters, where there are any.
        counted = not one.gpu_clock and any(rank.vitals.flows for rank in ranks_of(one))
        if (kind := one.history.stretches[-1].kind) and not counted:
            hosts = len({member.rank.host for member in one.members.values()})
            # Those with one role in a layout have their ranks equally far apart.
            stride = one.members[one.size - 1].rank.number - one.members[0].rank.number
            likes.setdefault((one.size, hosts, stride, one.gpu_clock, kind), []).append(one)
    slow = [found for group in likes.values() for found in _slow_ones(view, group)]
    # A fault that slows one communicator enough to matter is best placed by all that it slows.
    worst = max(slow, key=lambda one: one.cost, default=None)
    known: Drag | None = view.memory.get(KEY)
    if worst is None or worst.cost < LEAST_COST / (2 if known else 1):
        return None
    slow = sorted((one for one in slow if one.ratio**2 >= worst.ratio), key=lambda one: -one.cost)
    culprits, suspects = _shared(view, [one.communicator for one in slow])
    if known and known.culprits and not culprits and known.culprits <= suspects:
        culprits, suspects = known.culprits, frozenset()
    since, anchor = (known.since, known.anchor) if known else beginning(worst.communicator, worst.stretches)
    named = culprits | suspects
    return Drag(
        cost=min(max(sum(one.cost for one in slow if rank in _members(one)) for rank in _members(worst)), 1.0),
        ratio=worst.ratio,
        since=since,
        anchor=anchor,
        slowed=tuple(one.communicator for one in slow),
        culprits=culprits,
        suspects=suspects,
        symptom=f"makes transfers take {worst.ratio:.1f} times as long as {worst.reference}",
        evidence=tuple(
            f"In {one.communicator.label} ({listed(_members(one))}), the last rank to come needs {one.ratio:.1f} times "
            f"as long as {one.reference}."
            for one in slow[:LINES_OF_EVIDENCE]
        ),
        path=(
            f"Do like operations take longer once every member has come? Yes: in {len(slow)} of {len(view.fresh)} "
            "communicators, with no slow link to see.",
            f"What do those share? {listed(named).capitalize() if named else 'Nothing that narrows it down'}.",
        ),
    )


def _members(slow: _Slow) -> list[Rank]:
    return ranks_of(slow.communicator)


def _slow_ones(view: View, group: list[Communicator]) -> list[_Slow]:
    kind = group[0].history.stretches[-1].kind
    assert kind is not None
    gpu = group[0].gpu_clock
    if not gpu and 2 ** (kind[1] / 4) < _LEAST_BYTES_ON_HOST:
        return []
    limit = (_SLOWER_ON_GPU if gpu else _SLOWER_ON_HOST) ** (0.6 if KEY in view.memory else 1)
    usuals = [one.history.usual_s[kind] for one in group if kind in one.history.usual_s]
    typical = lower_median(np.array(usuals)) if usuals else None
    slow = []
    for communicator in group:
        # By how much it was slower than its likes even at its best.
        handicap = max(communicator.history.usual_s.get(kind, 0) / typical, 1) if typical else 1
        last = communicator.history.stretches[-1]
        before = communicator.history.stretches[-min(len(communicator.history.stretches), 2)]
        screened = any(stretch.shortest_s * handicap >= limit**0.5 * stretch.usual_s for stretch in (last, before))
        if screened and (found := _test(communicator, handicap, limit)):
            slow.append(found)
    return slow


def _test(communicator: Communicator, handicap: float, limit: float) -> _Slow | None:
    stretches = latest(communicator, len(communicator.history.stretches))
    ratios = np.log(np.maximum(stretches.shortest_s * handicap, 1e-9) / np.maximum(stretches.usual_s, 1e-9))
    tests = [(LASTING_S, limit)] if stretches.steps[-1] else [(span_s, limit * more) for span_s, more in _UNMARKED]
    found = next(filter(None, (_lasting(ratios, stretches.seconds, *test) for test in tests)), None)
    if found is None:
        return None
    count, level = found
    ratio = float(np.exp(level))
    cost = float(np.median(stretches.least_busy_s[-count:] / stretches.seconds[-count:])) * (1 - 1 / ratio)
    # The threads that drive a transfer need cores too.
    queueing = np.mean([delays(rank, LASTING_S)[1] for rank in ranks_of(communicator)[:_RANKS_CONSULTED]])
    if cost < 3 * queueing:
        return None
    reference = "in like communicators" if handicap**2 > ratio else "before"
    return _Slow(communicator, ratio, cost, onset(ratios, level), reference)


def _lasting(ratios: Shares, seconds: Shares, span_s: float, limit: float) -> tuple[int, float] | None:
    """The stretches that make up `span_s`, and their usual log of the ratio, if nearly all of them are that slow."""
    count = max(covering(seconds, span_s), _FEWEST_STRETCHES)
    if len(ratios) < count or seconds[-count:].sum() < 0.99 * span_s:
        return None
    level = lower_median(ratios[-count:])
    return (count, level) if level >= np.log(limit) and (ratios[-count:] < level / 2).sum() <= count // 8 else None


def _shared(view: View, slow: list[Communicator]) -> tuple[frozenset[Rank], frozenset[Rank]]:
    """Culprits and suspects. A rank is convicted if it is all that several slow communicators have in common."""
    graph = networkx.Graph((one, rank) for one in slow for rank in ranks_of(one))
    culprits: set[Rank] = set()
    suspects: set[Rank] = set()
    for cluster in networkx.connected_components(graph):
        count = sum(isinstance(node, Communicator) for node in cluster)
        common = {node for node in cluster if isinstance(node, Rank) and graph.degree(node) == count}
        (culprits if len(common) == 1 else suspects).update(common)
    # Listing most of a job is no answer.
    return frozenset(culprits), frozenset(suspects if 2 * len(suspects) <= len(view.job.ranks) else ())
