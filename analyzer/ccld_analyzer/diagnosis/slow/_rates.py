"""The rate of each link between two ranks: bytes over the time with data in flight, by TCP or by NCCL's steps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...state.columns import Column, distinct
from ...state.ranks import STALE_AFTER_S, Communicator, Member, Rank
from ...state.vitals import Flow, Sent
from ._drag import LASTING_S
from ._spending import busy_shares, idle_shares
from ._statistics import Shares, covering, median
from ._view import View, columns, latest

# With fewer bytes a second, a link's time is latency and delayed acknowledgements.
_LEAST_BYTES_PER_S = 40_000
# Links are compared if their traffic is within this factor.
_LIKE_TRAFFIC = 4
_MOST_CONNECTIONS = 64  # over which NCCL spreads what it sends to one peer
_READINGS_QUOTED = 5
_LEAST_BUSY_S = 0.005  # the kernel counts in ticks
_FEWEST_READINGS = 5
_CLOCK_S = Sent._fields.index("clock_s")
TCP = 0  # as a medium. NCCL's are by the communicator's size, and by whether the ends are on different hosts.


class Link(NamedTuple):
    sender: Rank
    receiver: Rank
    places: tuple[int, int]  # what each end belongs to: an address, a host, or failing those the rank
    medium: int
    flow: Flow
    communicator: Communicator | None
    traffic: float  # bytes a second, busy or not
    busy: float  # the share of time with data in flight

    @property
    def rate(self) -> float:
        return self.traffic / self.busy


class Links(NamedTuple):
    """Of one medium, as columns."""

    medium: int
    flows: Column
    receivers: Column  # ranks
    traffic: Column
    busy: Shares

    @property
    def rates(self) -> Column:
        return np.asarray(self.traffic / self.busy)

    def part(self, which: Column) -> "Links":
        return Links(self.medium, self.flows[which], self.receivers[which], self.traffic[which], self.busy[which])

    def slowest_first(self) -> "Links":
        return self.part(np.lexsort((self.traffic, self.rates)))

    def places(self, view: View) -> Column:
        """A row for the senders, and one for the receivers."""
        flows = view.job.flow_table
        if self.medium == TCP:
            return np.asarray(flows.address[np.array([self.flows, flows.opposites(self.flows)])])
        ends = np.array([flows.rank[self.flows], self.receivers])
        return view.job.rank_table.host[ends] if self.medium & 1 else ends

    def one(self, view: View, place: int) -> Link:
        return next(self.part(np.array([place])).each(view))

    def each(self, view: View) -> Iterator[Link]:
        job, ranks = view.job, view.job.rank_table.views
        parts = self.flows, self.receivers, self.places(view).T, self.traffic, self.busy
        for row, receiver, (here, there), traffic, busy in zip(*(part.tolist() for part in parts), strict=True):
            flow, sender = job.flow_table.views[row], ranks[job.flow_table.rank[row]]
            shared = None if self.medium == TCP else job.member_table.communicator[flow.member]
            communicator = None if shared is None else job.communicator_table.views[shared]
            yield Link(sender, ranks[receiver], (here, there), self.medium, flow, communicator, traffic, busy)


def like_links(view: View) -> Iterator[Links]:
    """Those that should be equally fast."""
    for links in _media(view):
        while len(links.flows):
            like = links.traffic >= links.traffic.max() / _LIKE_TRAFFIC
            if like.all():
                yield links
                break
            yield links.part(like)
            links = links.part(~like)


def with_receivers_ready(view: View, links: Links) -> Links:
    """On sockets, NCCL's send also waits for a receiver that has not come. That time is not the link's."""
    inside = 1.0 if links.medium == TCP else _times_inside(view, _receiving(view, links.flows))
    return links._replace(busy=np.maximum(np.minimum(links.busy, inside), 1e-4))


def past_rates(link: Link) -> list[tuple[float, float]]:
    """From each reading to the next, newest first: when that began, and the rate. Idle times are left out."""
    readings = link.flow.readings.array()[::-1]
    sent, began = columns(Sent, readings[:-1] - readings[1:]), columns(Sent, readings[1:]).at
    used = sent.bytes > link.traffic * sent.clock_s / 4
    return list(zip(began[used].tolist(), (sent.bytes / _busy_s(sent))[used].tolist(), strict=True))


def joint_rate(ways: list[Link]) -> float:
    """Of connections side by side, to be quoted."""
    return sum(_settled_rate(way) * way.busy for way in ways) / max(way.busy for way in ways)


def _settled_rate(link: Link) -> float:
    """A median, since a fresh fault's first reading is partly healthy. NCCL's readings also hold a receiver's delay."""
    rates = [] if link.communicator else [rate for _, rate in past_rates(link)[:_READINGS_QUOTED]]
    return float(median(rates)) if rates else link.rate


def time_transferring(view: View, ends: tuple[Member, Member]) -> float:
    """At most this share of time, for a sender and a receiver. Where members end together, a late one is left out."""
    communicator, members = ends[0].communicator, np.array([member.row for member in ends])
    if view.fresh[communicator.row] and not view.exchanging[members].any():
        stretches = latest(communicator, covering(communicator.history.elapsed[:, 0], LASTING_S))
        if not stretches.kind.any():
            # Members leave an all-to-all or a broadcast at different times, and only the receiver waits for the link.
            return float(_times_inside(view, members[1:])[0])
        return float(stretches.least_busy_s.sum() / stretches.seconds.sum())
    return float(_times_inside(view, members).min())


def _times_inside(view: View, members: Column) -> Shares:
    """The share of time that each spent in its communicator's operations; or in any, if those are not timed."""
    table, shares = view.job.member_table, np.empty(len(members))
    if (timed := view.fresh[table.communicator[members]] & ~view.exchanging[members]).any():
        shares[timed] = busy_shares(view, members[timed], LASTING_S)
    if not timed.all():
        shares[~timed] = 1 - np.fmax(idle_shares(view, table.rank[members[~timed]], LASTING_S), 0)
    return shares


def _media(view: View) -> Iterator[Links]:
    job, table = view.job, view.job.flow_table
    if not len(flows := (table.readings.count >= _FEWEST_READINGS).nonzero()[0]):
        return
    flows, traffic, busy = _lately(view, flows)
    by_nccl = table.member[flows] >= 0
    # Only between the job's own ranks: a connection to a file server is no link of theirs.
    tcp = (~by_nccl).nonzero()[0]
    tcp = tcp[table.opposites(flows[tcp]) >= 0]
    connections = Links(TCP, flows[tcp], table.rank[table.opposites(flows[tcp])], traffic[tcp], busy[tcp])
    yield connections
    members = _receiving(view, flows[by_nccl])
    steps = Links(-1, flows[by_nccl], job.member_table.rank[members], traffic[by_nccl], busy[by_nccl])
    apart = job.rank_table.host[table.rank[steps.flows]] != job.rank_table.host[steps.receivers]
    media = job.communicator_table.size[job.member_table.communicator[members]] << 1 | apart
    # On sockets, NCCL's send is done once the kernel has buffered it, so TCP's own counters say more.
    judged = (steps.receivers >= 0) & (_traffic_beside(view, steps, connections) < steps.traffic / _MOST_CONNECTIONS)
    for medium in distinct(media[judged]).tolist():
        yield steps.part((judged & (media == medium)).nonzero()[0])._replace(medium=medium)


def _receiving(view: View, flows: Column) -> Column:
    """The members at the other ends of NCCL's."""
    senders = view.job.flow_table.member[flows]
    return np.asarray(senders - view.job.member_table.local_rank[senders] + view.job.flow_table.peer[flows])


def _traffic_beside(view: View, links: Links, others: Links) -> Column | float:
    """For each link, that of the last of `others` between the same ranks."""
    if not len(others.flows):
        return 0.0
    pairs, known = (
        view.job.flow_table.rank[one.flows].astype(np.int64) << 32 | one.receivers for one in (links, others)
    )
    order = known.argsort(kind="stable")
    found = order[known[order].searchsorted(pairs, "right") - 1]
    return np.where(known[found] == pairs, others.traffic[found], 0)


def _lately(view: View, flows: Column) -> tuple[Column, Column, Shares]:
    """Those that have sent in the last few seconds, or in a job with long steps lately; their traffic; their `busy`."""
    series = view.job.flow_table.readings
    steps = np.maximum(series.within(flows, _CLOCK_S, LASTING_S - 0.1) + 1, _FEWEST_READINGS - 1)
    last = series.back(flows)
    sent = columns(Sent, last - series.back(flows, steps))
    used = (sent.clock_s >= LASTING_S - 0.1) & (view.now - columns(Sent, last).at <= STALE_AFTER_S + sent.at / 2)
    used &= sent.bytes >= _LEAST_BYTES_PER_S * sent.clock_s
    clock_s = sent.clock_s[used]
    return flows[used], sent.bytes[used] / clock_s, _busy_s(sent)[used] / clock_s


def _busy_s(sent: Sent) -> Column:
    return np.asarray(np.maximum(sent.busy_s - sent.held_s, _LEAST_BUSY_S))
