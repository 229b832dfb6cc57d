"""The rate of each link between two ranks: bytes over the time with data in flight, by TCP or by NCCL's steps."""

import itertools
import statistics
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ...state._job import STALE_AFTER_S, Communicator, Member, Rank
from ...state._vitals import Ends, Flow, Sent, difference
from ._drag import LASTING_S
from ._view import View, covering, latest

# With fewer bytes a second, a link's time is latency and delayed acknowledgements.
_LEAST_BYTES_PER_S = 40_000
# Links are compared if their traffic is within this factor.
_LIKE_TRAFFIC = 4
_MOST_CONNECTIONS = 64  # over which NCCL spreads what it sends to one peer
_READINGS_QUOTED = 5
_LEAST_BUSY_S = 0.005  # the kernel counts in ticks


class Link(NamedTuple):
    sender: Rank
    receiver: Rank
    places: tuple[Hashable, Hashable]  # what each end belongs to: an address, a host, or failing those the rank
    medium: Hashable
    flow: Flow
    communicator: Communicator | None
    traffic: float  # bytes a second, busy or not
    busy: float  # the share of time with data in flight

    @property
    def rate(self) -> float:
        return self.traffic / self.busy


def like_links(view: View) -> Iterator[list[Link]]:
    """Those that should be equally fast."""
    media: dict[Hashable, list[Link]] = {}
    found = list(_links(view))
    # On sockets, NCCL's send is done once the kernel has buffered it, so TCP's own counters say more.
    by_tcp = {(link.sender, link.receiver): link.traffic for link in found if not link.communicator}
    for link in found:
        if not link.communicator or by_tcp.get((link.sender, link.receiver), 0) < link.traffic / _MOST_CONNECTIONS:
            media.setdefault(link.medium, []).append(link)
    for links in media.values():
        links.sort(key=lambda link: link.traffic)
        while links:
            least = links[-1].traffic / _LIKE_TRAFFIC
            yield [link for link in links if link.traffic >= least]
            links = [link for link in links if link.traffic < least]


def with_receiver_ready(view: View, link: Link) -> Link:
    """On sockets, NCCL's send also waits for a receiver that has not come. That time is not the link's."""
    members = (member for member in link.receiver.members.values() if member.communicator is link.communicator)
    inside = min((_time_inside(view, member, LASTING_S) for member in members), default=1.0)
    return link._replace(busy=max(min(link.busy, inside), 1e-4))


def past_rates(link: Link) -> list[tuple[float, float]]:
    """From each reading to the next, newest first: when that began, and the rate. Idle times are left out."""
    pairs = reversed(list(itertools.pairwise(link.flow.readings)))
    parts = ((first.at, difference(first, last)) for first, last in pairs)
    return [(at, sent.bytes / _busy_s(sent)) for at, sent in parts if sent.bytes > link.traffic * sent.clock_s / 4]


def joint_rate(ways: list[Link]) -> float:
    """Of connections side by side, to be quoted."""
    return sum(_settled_rate(way) * way.busy for way in ways) / max(way.busy for way in ways)


def _settled_rate(link: Link) -> float:
    """A median, since a fresh fault's first reading is partly healthy. NCCL's readings also hold a receiver's delay."""
    rates = [] if link.communicator else [rate for _, rate in past_rates(link)[:_READINGS_QUOTED]]
    return statistics.median(rates) if rates else link.rate


def time_transferring(view: View, communicator: Communicator, ends: tuple[Rank, Rank]) -> float:
    """At most this share of time. Waits for a late rank are left out, where all members take part."""
    members = [member for member in communicator.members.values() if member.rank in ends]
    if communicator in view.fresh and not any(member.peers for member in members):
        stretches = latest(communicator, covering(communicator.history.elapsed[:, 0], LASTING_S))
        return float(stretches.least_busy_s.sum() / stretches.seconds.sum())
    return min(_time_inside(view, member, LASTING_S) for member in members)


def _time_inside(view: View, member: Member, span_s: float) -> float:
    """The share of time that a member spent in its communicator's operations; or in any, if those are not timed."""
    if member.communicator in view.fresh and not member.peers:
        return view.busy_share(member, span_s)
    timeline = view.timeline(member.rank)
    return 1 - timeline.idle_share(span_s) if timeline else 1.0


def _links(view: View) -> Iterator[Link]:
    senders = [rank for rank in view.job.ranks.values() if rank.vitals.flows]
    owners = {key: rank for rank in senders for key in rank.vitals.flows if isinstance(key, Ends)}
    for rank in senders:
        for key, flow in rank.vitals.flows.items():
            sent = _lately(flow, view.now)
            if sent is None:
                continue
            traffic, busy = sent.bytes / sent.clock_s, _busy_s(sent) / sent.clock_s
            if isinstance(key, Ends):
                # Only between the job's own ranks: a connection to a file server is no link of theirs.
                if receiver := owners.get(Ends(*key[2:], *key[:2])):
                    yield Link(rank, receiver, (key.address, key.peer_address), "tcp", flow, None, traffic, busy)
            elif (member := rank.members.get(key.communicator)) and key.peer in member.communicator.members:
                peer, shared = member.communicator.members[key.peer], member.communicator
                apart = rank.host != peer.rank.host
                places = (rank.host, peer.rank.host) if apart else (rank, peer.rank)
                yield Link(rank, peer.rank, places, (shared.size, apart), flow, shared, traffic, busy)


def _lately(flow: Flow, now: float) -> Sent | None:
    """Over the last few seconds, or in a job with long steps the last few times that it sent."""
    readings = flow.readings
    if len(readings) < 5:
        return None
    last, back = readings[-1], 5
    while last.clock_s - readings[-back].clock_s < LASTING_S - 0.1 and back < len(readings):
        back += 1
    sent = difference(readings[-back], last)
    if sent.clock_s < LASTING_S - 0.1 or now - last.at > STALE_AFTER_S + sent.at / 2:
        return None
    return sent if sent.bytes >= _LEAST_BYTES_PER_S * sent.clock_s else None


def _busy_s(sent: Sent) -> float:
    return max(sent.busy_s - sent.held_s, _LEAST_BUSY_S)
