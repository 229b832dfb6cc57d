"""Measures each link's rate: bytes over the time with data in flight, from TCP's counters or NCCL's network steps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....state.columns import Column, distinct
from ....state.ranks import STALE_AFTER_S, Communicator, Member, Rank
from ....state.vitals import Flow, Sent
from .bottleneck import BOTTLENECK_S
from .statistics import Shares, covering, median
from .time_shares import busy_shares, idle_shares
from .view import View, columns, latest

# Below this many bytes a second, a link's time is mostly latency and delayed acknowledgements.
_MIN_BYTES_PER_S = 40_000
# Links are compared if their traffic is within this factor.
_SIMILAR_TRAFFIC = 4
_MAX_CONNECTIONS = 64  # NCCL spreads its traffic to one peer over at most this many
_READINGS_QUOTED = 5
_MIN_BUSY_S = 0.005  # the kernel counts in ticks
_MIN_READINGS = 5
_CLOCK_S = Sent._fields.index("clock_s")
TCP = 0  # a medium. NCCL's media are the communicator's size times 2, plus 1 if the link joins two hosts.


class Link(NamedTuple):
    sender: Rank
    receiver: Rank
    places: tuple[int, int]  # where each end is: an address, a host, or else the rank
    medium: int
    flow: Flow
    communicator: Communicator | None
    traffic: float  # bytes a second, busy or not
    busy: float  # the share of time with data in flight

    @property
    def rate(self) -> float:
        return self.traffic / self.busy


class Links(NamedTuple):
    """Many links of one medium, as columns."""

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
        """Return where each link's ends are, as in Link.places: a row for the senders, and one for the receivers."""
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


def similar_links(view: View) -> Iterator[Links]:
    """Yield groups of links that should be equally fast, because they have one medium and similar traffic."""
    for links in _media(view):
        while len(links.flows):
            similar = links.traffic >= links.traffic.max() / _SIMILAR_TRAFFIC
            if similar.all():
                yield links
                break
            yield links.part(similar)
            links = links.part(~similar)


def when_ready(view: View, links: Links) -> Links:
    """Remove from the links' busy time the wait for a late receiver, which NCCL's sends on sockets include."""
    inside = 1.0 if links.medium == TCP else _times_inside(view, _receiving(view, links.flows))
    return links._replace(busy=np.maximum(np.minimum(links.busy, inside), 1e-4))


def past_rates(link: Link) -> list[tuple[float, float]]:
    """Return the start time and rate of each interval between a link's readings, newest first, unless it was idle."""
    readings = link.flow.readings.array()[::-1]
    sent, began = columns(Sent, readings[:-1] - readings[1:]), columns(Sent, readings[1:]).at
    used = sent.bytes > link.traffic * sent.clock_s / 4
    return list(zip(began[used].tolist(), (sent.bytes / _busy_s(sent))[used].tolist(), strict=True))


def joint_rate(links: list[Link]) -> float:
    """Return the combined rate of parallel connections between two ranks, to show to the user."""
    return sum(_settled_rate(link) * link.busy for link in links) / max(link.busy for link in links)


def _settled_rate(link: Link) -> float:
    # A median, because a fault's first reading is partly healthy. Not for NCCL, whose readings include receiver delay.
    rates = [] if link.communicator else [rate for _, rate in past_rates(link)[:_READINGS_QUOTED]]
    return float(median(rates)) if rates else link.rate


def transfer_share(view: View, ends: tuple[Member, Member]) -> float:
    """Return an upper bound of the share of time that a sending and a receiving member spend moving data."""
    communicator, members = ends[0].communicator, np.array([member.row for member in ends])
    if view.fresh[communicator.row] and not view.exchanging[members].any():
        windows = latest(communicator, covering(communicator.history.elapsed[:, 0], BOTTLENECK_S))
        if not windows.kind.any():
            # Members leave an all-to-all or a broadcast at different times, and only the receiver waits for the link.
            # It also waits for a late sender, such as a root that first writes a checkpoint.
            idle_s = communicator.history.idle[-len(windows.seconds) :, np.array([one.local_rank for one in ends])]
            late_s = (idle_s[:, 0] - idle_s[:, 1]).clip(0).sum()
            return max(float(_times_inside(view, members[1:])[0] - late_s / windows.seconds.sum()), 0.0)
        return float(windows.least_busy_s.sum() / windows.seconds.sum())  # leaves out the wait for a late member
    return float(_times_inside(view, members).min())


def _times_inside(view: View, members: Column) -> Shares:
    """Return each member's share of time in its communicator's operations, or in any if those are not timed."""
    table, shares = view.job.member_table, np.empty(len(members))
    if (timed := view.fresh[table.communicator[members]] & ~view.exchanging[members]).any():
        shares[timed] = busy_shares(view, members[timed], BOTTLENECK_S)
    if not timed.all():
        shares[~timed] = 1 - np.fmax(idle_shares(view, table.rank[members[~timed]], BOTTLENECK_S), 0)
    return shares


def _media(view: View) -> Iterator[Links]:
    job, table = view.job, view.job.flow_table
    if not len(flows := (table.readings.count >= _MIN_READINGS).nonzero()[0]):
        return
    flows, traffic, busy = _recently_active(view, flows)
    by_nccl = table.member[flows] >= 0
    # Only connections between the job's ranks count, and not, say, one to a file server.
    tcp = (~by_nccl).nonzero()[0]
    tcp = tcp[table.opposites(flows[tcp]) >= 0]
    connections = Links(TCP, flows[tcp], table.rank[table.opposites(flows[tcp])], traffic[tcp], busy[tcp])
    yield connections
    members = _receiving(view, flows[by_nccl])
    steps = Links(-1, flows[by_nccl], job.member_table.rank[members], traffic[by_nccl], busy[by_nccl])
    remote = job.rank_table.host[table.rank[steps.flows]] != job.rank_table.host[steps.receivers]
    media = job.communicator_table.size[job.member_table.communicator[members]] << 1 | remote
    # On sockets, NCCL's send ends once the kernel has buffered it, so TCP's counters are used instead.
    judged = (steps.receivers >= 0) & (_traffic_beside(view, steps, connections) < steps.traffic / _MAX_CONNECTIONS)
    for medium in distinct(media[judged]).tolist():
        yield steps.part((judged & (media == medium)).nonzero()[0])._replace(medium=medium)


def _receiving(view: View, flows: Column) -> Column:
    """Return the receiving member of each of these NCCL flows."""
    senders = view.job.flow_table.member[flows]
    return np.asarray(senders - view.job.member_table.local_rank[senders] + view.job.flow_table.peer[flows])


def _traffic_beside(view: View, links: Links, others: Links) -> Column | float:
    """Return, for each link, the traffic of the last link in `others` that joins the same two ranks."""
    if not len(others.flows):
        return 0.0
    senders = view.job.flow_table.rank
    pairs, known = (senders[one.flows].astype(np.int64) << 32 | one.receivers for one in (links, others))
    order = known.argsort(kind="stable")
    found = order[known[order].searchsorted(pairs, "right") - 1]
    return np.where(known[found] == pairs, others.traffic[found], 0)


def _recently_active(view: View, flows: Column) -> tuple[Column, Column, Shares]:
    """Return the flows that sent data recently, with their bytes a second and their share of time in flight."""
    series = view.job.flow_table.readings
    steps = np.maximum(series.within(flows, _CLOCK_S, BOTTLENECK_S - 0.1) + 1, _MIN_READINGS - 1)
    last = series.back(flows)
    sent = columns(Sent, last - series.back(flows, steps))
    used = (sent.clock_s >= BOTTLENECK_S - 0.1) & (view.now - columns(Sent, last).at <= STALE_AFTER_S + sent.at / 2)
    used &= sent.bytes >= _MIN_BYTES_PER_S * sent.clock_s
    clock_s = sent.clock_s[used]
    return flows[used], sent.bytes[used] / clock_s, _busy_s(sent)[used] / clock_s


def _busy_s(sent: Sent) -> Column:
    return np.asarray(np.maximum(sent.busy_s - sent.held_s, _MIN_BUSY_S))
