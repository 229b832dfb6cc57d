"""The details that agents send about quiet ranks. Each function returns rows, and the index of each row's rank."""

import numpy as np

from ccld_probe.agent.ranks.node import CALLS_SENT_PER_COMMUNICATOR
from ccld_proto.tables import Rows

from ..cluster.groups import USED
from ..cluster.links import GROUP_OF
from ..cluster.state import Cluster, Places
from ..timing.layout import Array
from .samples import between

# The fields of the protocol's Link message, and the rank that it belongs to.
_LINK = np.dtype([(name, "i8") for name in ("rank", "communicator", "peer", "sending", "posted", "moved", "done")])
# NCCL posts this many network steps at once. On a dead link, half of them reach the network.
_STEPS = 8


def pending(cluster: Cluster, ranks: Array, places: Places) -> tuple[Rows, Array]:
    """Return all operations that are submitted but not completed. There are never so many that an agent drops some."""
    programs, roles = cluster.programs, cluster.roles[ranks]
    owners, chosen = between(programs.firsts[roles, places.completed] - 1, programs.firsts[roles, places.submitted] - 1)
    rows, counters = programs.operations.take(chosen), programs.counters[chosen]
    earlier = cluster.steps[-1].number * programs.each_step[roles[owners], counters]
    rows["sequence"] += earlier.astype(np.uint64)
    rows["call"] = rows["sequence"] * (counters < USED)
    rows["started"] = programs.places[chosen] < places.started[owners]
    cluster.calls.insert_odd_call(ranks[owners], rows)
    return rows, owners


def last_calls(cluster: Cluster, ranks: Array, places: Places) -> tuple[Rows, Array]:
    """Return each communicator's calls around its last completed one, and its most recent calls."""
    settled, made = (cluster.totals(ranks, place)[:, :USED] for place in (places.completed, places.submitted))
    first, half = made - CALLS_SENT_PER_COMMUNICATOR, CALLS_SENT_PER_COMMUNICATOR // 2
    after, last = np.stack([settled - half, first], axis=2), np.stack([np.minimum(settled + half, first), made], axis=2)
    ranges, numbers = between(np.maximum(after, 0).ravel(), last.ravel())
    owners = ranges // (2 * USED)
    return cluster.calls.rows(ranks[owners], ranges // 2 - owners * USED, numbers), owners


def links(cluster: Cluster, ranks: Array, places: Places) -> tuple[Rows, Array]:
    """Return the counters of NCCL's network steps to and from other hosts, for a single channel."""
    done, posted = (cluster.totals(ranks, place) * _STEPS for place in (places.completed, places.started))
    ends = np.stack([cluster.links.senders[ranks], cluster.links.receivers[ranks]], axis=2)
    owners, counters, sending = np.nonzero((ends >= 0) & (posted > 0)[:, :, None])
    rows, peers, groups = np.zeros(len(owners), _LINK), ends[owners, counters, sending], GROUP_OF[counters]
    rows["communicator"], rows["peer"], rows["sending"] = groups + 1, cluster.groups.local_rank[peers, groups], sending
    rows["posted"], rows["done"] = posted[owners, counters], done[owners, counters]
    rows["moved"] = rows["done"]
    if cluster.hang and (cut_off := cluster.hang.cut_off) is not None:
        dead = (ranks[owners] == cut_off) | (peers == cut_off)
        rows["moved"] += (rows["posted"] - rows["done"]) // 2 * dead * sending
    return rows, owners
