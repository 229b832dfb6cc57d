"""Links that are far slower than their likes, or than they were, and the end that they share.

Durations cannot find one, since an operation takes every member as long as its slowest link does.
"""

import itertools
import math

import numpy as np

from ...state.columns import distinct
from ...state.ranks import Communicator, Rank
from ..connectivity import clusters, common_ends
from ..wording import MAX_EVIDENCE_LINES, listed
from ._drag import KEY, LASTING_S, LEAST_COST, Drag
from ._rates import Link, Links, joint_rate, like_links, past_rates, time_transferring, with_receivers_ready
from ._view import View, rows_of

# How many times slower than its likes. TCP's rates differ by two on busy hosts; NCCL's come from the NIC.
_SLOWER_BY_TCP, _SLOWER_BY_NCCL = 2.75, 1.7
# A link's best is a record, which it misses more easily than it falls behind its likes.
_SLOWER_THAN_BEST = 1.5
# Within this factor of the slowest, a link has a fault of its own, or its acknowledgements cross the same one.
_AS_SLOW = 2.5
# Over a fast link, TCP's rate is mostly the hosts' speed at copying, which varies severalfold with their other work.
_LEAST_COST_OF_ALL_TCP = 0.2
_FEWEST_READINGS = 4
# Of like links, only so many of the slowest are examined. If all of those are slow, the fault is the fabric's.
_MOST_EXAMINED = 512


def find_slow_links(view: View) -> Drag | None:
    drags = filter(None, (_drag(view, links) for links in like_links(view)))
    return max(drags, key=lambda drag: drag.cost, default=None)


def _drag(view: View, links: Links) -> Drag | None:
    known: Drag | None = view.memory.get(KEY)
    rates = links.rates
    first = links.one(view, int(rates.argmin()))
    limit = _SLOWER_BY_NCCL if first.communicator else _SLOWER_BY_TCP
    limit = limit**0.6 if known else limit
    # Most links of a small job touch the faulty host, so the usual rate is taken from the fastest quarter.
    ordered = np.sort(rates)
    usual, reference = float(ordered[math.ceil(0.75 * (len(rates) - 1))]), "like links carry"
    if known and not (known.culprits | known.suspects).isdisjoint((first.sender, first.receiver)):
        # It has not recovered because the others have become slow too.
        usual = max(usual, known.usual_rate) if known.medium == links.medium else usual
    if max(usual, first.flow.best_rate / _SLOWER_THAN_BEST) < limit * first.rate:
        return None
    many = len(rates) > _MOST_EXAMINED
    examined = links.part(rates.argpartition(_MOST_EXAMINED)[:_MOST_EXAMINED]) if many else links
    examined = with_receivers_ready(view, examined).slowest_first()
    slowest = examined.one(view, 0)
    if everywhere := usual < limit * slowest.rate:
        usual, reference = slowest.flow.best_rate, "it has carried"
        if usual < _SLOWER_THAN_BEST * limit * slowest.rate:
            return None
    ratio, divide = usual / slowest.rate, math.sqrt(usual * slowest.rate)
    communicator, inside = _carried(view, slowest)
    cost = min(slowest.busy, inside) * (1 - 1 / ratio)
    # TCP runs on the hosts' cores, and is slow when they are short.
    queueing = float(view.delays(rows_of((slowest.sender, slowest.receiver)), LASTING_S)[1].max())
    since = _onset(slowest, max(divide, 1.5 * slowest.rate))
    if known is None:
        if since is None or slowest.flow.readings[-1].at - since < LASTING_S - 0.1:
            return None
        least = _LEAST_COST_OF_ALL_TCP + 2 * queueing if everywhere and not slowest.communicator else LEAST_COST
        if cost < least + queueing / 2:
            return None
    elif cost < LEAST_COST / 2:
        return None
    slow = _slow_ones(view, links, examined, divide)
    culprits, suspects = _blame(slow)
    # A part of the slow links can seem to share an end that the whole does not.
    slow_at_sight = int(np.count_nonzero(rates <= min(divide, _AS_SLOW * slowest.rate)))
    crowded = min(slow_at_sight, 2 * len(slow)) > _MOST_EXAMINED
    if crowded or (everywhere and len(distinct(links.places(view).ravel())) > 2):
        culprits = suspects = frozenset()
    elif known and known.culprits and not culprits and known.culprits <= suspects:
        culprits, suspects = known.culprits, frozenset()
    ends = [(link.sender, link.flow.interface) for link in slow if link.flow.interface]
    source = "NCCL's network steps" if slowest.communicator else "TCP's counters"
    # One rank may reach another by several connections, side by side.
    pairs: dict[tuple[Rank, Rank], list[Link]] = {}
    for link in slow:
        pairs.setdefault((link.sender, link.receiver), []).append(link)
    rate = joint_rate(pairs[slowest.sender, slowest.receiver])
    return Drag(
        cost=cost,
        ratio=ratio,
        since=known.since if known else since or view.now,
        anchor=known.anchor if known else f"link:{slowest.sender.number}:{slowest.sender.operations}",
        slowed=(communicator,) if communicator else (),
        culprits=culprits,
        suspects=suspects,
        nics={rank.number: interface for rank, interface in ends},
        medium=slowest.medium,
        usual_rate=min(usual, known.usual_rate or usual) if known else usual,
        symptom=f"carries {_spoken(rate)}, where {reference} {_spoken(rate * ratio)}",
        evidence=tuple(
            f"Rank {sender.number} sends to rank {receiver.number} at {_spoken(joint_rate(ways))}, and has data "
            f"in flight {ways[0].busy:.0%} of the time, by {source}."
            for (sender, receiver), ways in itertools.islice(pairs.items(), MAX_EVIDENCE_LINES)
        ),
        path=(
            f"Is a link slow while its receiver is ready? Yes: {ratio:.1f} times (from {limit:.1f}).",
            f"Do the slow links share one end? {f'Yes: {listed(culprits)}' if culprits else 'No'}.",
        ),
    )


def _carried(view: View, link: Link) -> tuple[Communicator | None, float]:
    """The communicator that most likely uses it, and the share of time for which those of both ends move data."""
    senders = {member.communicator: member for member in link.sender.members.values()}
    times = {
        member.communicator: time_transferring(view, (senders[member.communicator], member))
        for member in link.receiver.members.values()
        if member.communicator in senders and (view.fresh[member.communicator.row] or view.exchanging[member.row])
    }
    likeliest = max(times, key=times.__getitem__, default=None)
    return link.communicator or likeliest, sum(times.values())


def _onset(link: Link, divide: float) -> float | None:
    """Since when it has been slow, with one reading in eight excused."""
    since, slow, fast = None, 0, 0
    for at, rate in past_rates(link):
        if rate <= divide:
            since, slow = at, slow + 1
        elif (fast := fast + 1) > slow // 7:
            break
    return since if slow >= _FEWEST_READINGS else None


def _slow_ones(view: View, links: Links, examined: Links, divide: float) -> list[Link]:
    rates = examined.rates
    slow = list(examined.part(rates <= min(divide, _AS_SLOW * rates[0])).each(view))
    if len(ends := {place for link in slow for place in link.places}) != 2:
        return slow
    places, (one, other) = links.places(view), ends
    touching = (places == one).any(axis=0) != (places == other).any(axis=0)
    beside = list(with_receivers_ready(view, links.part(touching)).slowest_first().each(view))
    if beside and beside[0].rate <= divide:
        # One link names both of its ends. Another tells them apart, if it is far slower than any at the other end.
        (end,) = ends.intersection(beside[0].places)
        if all(end in link.places or link.rate >= 2 * beside[0].rate for link in beside):
            return [*slow, beside[0]]
    return slow


def _blame(slow: list[Link]) -> tuple[frozenset[Rank], frozenset[Rank]]:
    """In each cluster of slow links: the ranks at the one place that all share, or else all ends as suspects."""
    at: dict[int, set[Rank]] = {}
    for link in slow:
        for place, rank in zip(link.places, (link.sender, link.receiver), strict=True):
            at.setdefault(place, set()).add(rank)
    culprits: set[Rank] = set()
    suspects: set[Rank] = set()
    for cluster in clusters([link.places for link in slow]):
        # A link within one place, as on loopback, does not single that place out.
        common = list(common_ends(cluster)) if all(len(edge) == 2 for edge in cluster) else []
        if len(common) == 1:
            culprits |= at[common[0]]
        else:
            suspects.update(*(at[place] for edge in cluster for place in edge))
    return frozenset(culprits), frozenset(suspects - culprits)


def _spoken(bytes_per_s: float) -> str:
    megabits = bytes_per_s * 8 / 1e6
    return f"{megabits:.0f} Mbit/s" if megabits < 1000 else f"{megabits / 1000:.1f} Gbit/s"
