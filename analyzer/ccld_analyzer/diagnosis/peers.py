"""Finds which ranks do the same work, and so may be compared. The stages of one pipeline do different work."""

import numpy as np

from ..state.columns import Column, marked, run_starts
from ..state.job import Job
from ..state.members import Condition
from .connectivity import components

# What a rank did longer ago than this says nothing about the work that it does now.
LATELY_S = 120.0


def pipelines(job: Job, now: float) -> Column:
    """Label each rank's row with its pipeline, or with -1 if the rank has made no recent send or receive."""
    members, communicators, count = job.member_table, job.communicator_table, len(job.ranks)
    if not len(members.peers):
        return np.full(count, -1)
    own, peers = members.peers.member, members.peers.peer
    shared = members.communicator[own]
    # An all-to-all is no pipeline. NCCL reports it as sends and receives with all members, the rank itself included.
    # In a pipeline of up to three stages, every rank may also exchange data with all the others.
    fewest = np.where(members.rank >= 0, np.bincount(own, minlength=len(members)), communicators.size.max())
    all_to_all = (communicators.size > 3) & (communicators.over(np.minimum, fewest) >= communicators.size - 1)
    to_itself = marked(own[peers == members.local_rank[own]], len(members))
    senders, receivers = members.rank[own], members.rank[communicators.first[shared] + peers]
    staged = ~all_to_all[shared] & ~to_itself[own] & (now - members.exchanged_at[own] <= LATELY_S) & (receivers >= 0)
    staged &= ~members.has(Condition.BACKGROUND)[own]
    senders, receivers = senders[staged], receivers[staged]
    return np.where(marked(np.append(senders, receivers), count), components(count, senders, receivers), -1)


def do_the_same_work(job: Job, pipeline_of: Column) -> Column:
    """Return a mask of the communicators whose members are all known, with no two in the same pipeline."""
    members, communicators = job.member_table, job.communicator_table
    whole = (communicators.present == communicators.size) & (communicators.size > 1)
    if pipeline_of.max(initial=-1) < 0:
        return np.asarray(whole)
    pipeline = np.append(pipeline_of, -1)[members.rank]
    pairs = np.sort((members.communicator.astype(np.int64) << 32 | pipeline)[pipeline >= 0])
    return np.asarray(whole & ~marked(pairs[~run_starts(pairs)] >> 32, len(whole)))
