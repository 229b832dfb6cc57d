"""Applies the tables that say how far each member of a communicator has come.

For each reported row, `members` has its index in the job's table of members, and `at` has when it was received.
"""

import numpy as np

from ccld_proto.tables import Rows

from ..state.columns import Column, distinct
from ..state.history import Timing
from ..state.job import Job
from ..state.members import LOCAL_RANK_BITS, Exchanges, peer_keys
from ..state.settling import add_timings
from .limits import MAX_PEERS
from .progress import counts

_COUNTERS = "calls", "settled_call", "submitted", "started", "completed", "timed"


def apply_positions(job: Job, members: Column, reported: Rows, at: Column) -> None:
    table, conditions = job.member_table, reported["flags"].astype(np.uint8)
    if len(changed := np.flatnonzero(conditions != table.condition[members])):
        rows, conditions = members[changed], conditions[changed]
        table.condition[rows] = conditions
        np.bitwise_or.at(job.communicator_table.conditions_seen, table.communicator[rows], conditions)
    values = {name: counts(reported[name]) for name in _COUNTERS}
    table.moved_at[members] = at
    for name, column in values.items():
        getattr(table, name)[members] = column
    # One more call than launches is a launch in progress. A larger lead counts calls that are never launched.
    unseen = counts(reported["untimed"]) + np.maximum(values["calls"] - values["submitted"] - 1, 0)
    more = np.flatnonzero(unseen > table.unseen[members])
    table.unseen[members[more]], table.unseen_at[members[more]] = unseen[more], at[more]


def apply_peers(job: Job, members: Column, reported: Rows, at: Column) -> None:
    job.sweep()  # a new member may reuse the row of one that has just left
    table, ranks = job.member_table, job.rank_table
    real = reported["peer"] < job.communicator_table.size[table.communicator[members]]
    keys = np.where(real, peer_keys(members, reported["peer"]), -1)
    places = table.peers.find(keys)
    if len(new := keys[real & (places < 0)]):
        new = distinct(new)
        owners = table.rank[new >> LOCAL_RANK_BITS]
        fits = np.bincount(np.append(table.rank[table.peers.member], owners))[owners] <= MAX_PEERS
        ranks.overflowed[owners[~fits]] = True
        table.peers.insert(new[fits])
        places = table.peers.find(keys)
    known = places >= 0
    table.peers.counts[places[known]] = np.array([counts(reported[name]) for name in Exchanges._fields]).T[known]
    table.exchanged_at[members] = table.moved_at[members] = at


def apply_timings(job: Job, members: Column, reported: Rows) -> None:
    timings = np.empty((len(Timing._fields), len(reported)), np.int64)
    for values, name in zip(timings, Timing._fields, strict=True):
        values[:] = reported[name]
    add_timings(job, members, counts(reported["sequence"]), timings)
