"""Links that are far slower than their likes, or than they were, and the end that they share.

Durations cannot find one, since an operation takes every member as long as its slowest link does.
"""

import math
from collections.abc import Hashable

import networkx

from ...state._job import Communicator, Rank
from .._case import LINES_OF_EVIDENCE
from .._finding import listed
from ._drag import KEY, LASTING_S, LEAST_COST, Drag
from ._rates import Link, joint_rate, like_links, past_rates, time_transferring, with_receiver_ready
from ._view import View, delays

# How many times slower than its likes. TCP's rates differ by two on busy hosts; NCCL's come from the NIC.
_SLOWER_BY_TCP, _SLOWER_BY_NCCL = 2.75, 1.7
# A link's best is a record, which it misses more easily than it falls behind its likes.
_SLOWER_THAN_BEST = 1.5
# Within this factor of the slowest, a link has a fault of its own, or its acknowledgements cross the same one.
_AS_SLOW = 2.5
# Over a fast link, TCP's rate is mostly the hosts' speed at copying, which varies severalfold with their other work.
_LEAST_COST_OF_ALL_TCP = 0.2
_FEWEST_READINGS = 4


def find_slow_links(view: View) -> Drag | None:
    drags = filter(None, (_drag(view, links) for links in like_links(view)))
    return max(drags, key=lambda drag: drag.cost, default=None)


def _drag(view: View, links: list[Link]) -> Drag | None:
    known: Drag | None = view.memory.get(KEY)
    links.sort(key=lambda link: link.rate)
    limit = _SLOWER_BY_NCCL if links[0].communicator else _SLOWER_BY_TCP
    limit = limit**0.6 if known else limit
    # Most links of a small job touch the faulty host, so the usual rate is taken from the fastest quarter.
    usual, reference = links[math.ceil(0.75 * (len(links) - 1))].rate, "like links carry"
    if known and not (known.culprits | known.suspects).isdisjoint((links[0].sender, links[0].receiver)):
        # It has not recovered because the others have become slow too.
        usual = max(usual, known.usual_rate) if known.medium == links[0].medium else usual
    if max(usual, links[0].flow.best_rate / _SLOWER_THAN_BEST) < limit * links[0].rate:
        return None
    links = sorted((with_receiver_ready(view, link) for link in links), key=lambda link: link.rate)
    slowest = links[0]
    if everywhere := usual < limit * slowest.rate:
        usual, reference = slowest.flow.best_rate, "it has carried"
        if usual < _SLOWER_THAN_BEST * limit * slowest.rate:
            return None
    ratio, divide = usual / slowest.rate, math.sqrt(usual * slowest.rate)
    communicator, inside = _carried(view, slowest)
    cost = min(slowest.busy, inside) * (1 - 1 / ratio)
    # TCP runs on the hosts' cores, and is slow when they are short.
    queueing = max(delays(rank, LASTING_S)[1] for rank in (slowest.sender, slowest.receiver))
    since = _onset(slowest, max(divide, 1.5 * slowest.rate))
    if known is None:
        if since is None or slowest.flow.readings[-1].at - since < LASTING_S - 0.1:
            return None
        least = _LEAST_COST_OF_ALL_TCP + 2 * queueing if everywhere and not slowest.communicator else LEAST_COST
        if cost < least + queueing / 2:
            return None
    elif cost < LEAST_COST / 2:
        return None
    slow = _slow_ones(links, divide)
    culprits, suspects = _blame(slow)
    if everywhere and len({place for link in links for place in link.places}) > 2:
        culprits = suspects = frozenset()
    elif known and known.culprits and not culprits and known.culprits <= suspects:
        culprits, suspects = known.culprits, frozenset()
    ends = [(link.sender, link.flow.interface) for link in slow if link.flow.interface]
    source = "NCCL's network steps" if slowest.communicator else "TCP's counters"
    # One rank may reach another by several connections, side by side.
    pairs: dict[tuple[Rank, Rank], list[Link]] = {}
    for link in slow:
        pairs.setdefault((link.sender, link.receiver), []).append(link)
    rates = {pair: joint_rate(ways) for pair, ways in pairs.items()}
    rate = rates[slowest.sender, slowest.receiver]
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
            f"Rank {sender.number} sends to rank {receiver.number} at {_spoken(rates[sender, receiver])}, and has data "
            f"in flight {ways[0].busy:.0%} of the time, by {source}."
            for (sender, receiver), ways in list(pairs.items())[:LINES_OF_EVIDENCE]
        ),
        path=(
            f"Is a link slow while its receiver is ready? Yes: {ratio:.1f} times (from {limit:.1f}).",
            f"Do the slow links share one end? {f'Yes: {listed(culprits)}' if culprits else 'No'}.",
        ),
    )


def _carried(view: View, link: Link) -> tuple[Communicator | None, float]:
    """The communicator that most likely uses it, and the share of time for which those of both ends move data."""
    shared = {member.communicator for member in link.sender.members.values()}
    times = {
        member.communicator: time_transferring(view, member.communicator, (link.sender, link.receiver))
        for member in link.receiver.members.values()
        if member.communicator in shared and (member.communicator in view.fresh or member.peers)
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


def _slow_ones(links: list[Link], divide: float) -> list[Link]:
    slow = [link for link in links if link.rate <= min(divide, _AS_SLOW * links[0].rate)]
    ends = {place for link in slow for place in link.places}
    beside = [link for link in links if len(ends.intersection(link.places)) == 1]
    if len(ends) == 2 and beside and beside[0].rate <= divide:
        # One link names both of its ends. Another tells them apart, if it is far slower than any at the other end.
        (end,) = ends.intersection(beside[0].places)
        if all(end in link.places or link.rate >= 2 * beside[0].rate for link in beside):
            return [*slow, beside[0]]
    return slow


def _blame(slow: list[Link]) -> tuple[frozenset[Rank], frozenset[Rank]]:
    """In each cluster of slow links: the ranks at the one place that all share, or else all ends as suspects."""
    graph = networkx.Graph(link.places for link in slow)
    at: dict[Hashable, set[Rank]] = {}
    for link in slow:
        for place, rank in zip(link.places, (link.sender, link.receiver), strict=True):
            at.setdefault(place, set()).add(rank)
    culprits: set[Rank] = set()
    suspects: set[Rank] = set()
    for places in networkx.connected_components(graph):
        edges = graph.subgraph(places).number_of_edges()
        common = [place for place in places if graph.degree(place) == edges]
        if len(common) == 1:
            culprits |= at[common[0]]
        else:
            suspects.update(*(at[place] for place in places))
    return frozenset(culprits), frozenset(suspects - culprits)


def _spoken(bytes_per_s: float) -> str:
    megabits = bytes_per_s * 8 / 1e6
    return f"{megabits:.0f} Mbit/s" if megabits < 1000 else f"{megabits / 1000:.1f} Gbit/s"
