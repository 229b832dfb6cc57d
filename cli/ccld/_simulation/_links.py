"""NCCL's links between hosts: a ring for each communicator, and a pipeline's neighbours."""

from typing import NamedTuple

import numpy as np

from ._groups import PIPELINE, USED, Groups
from ._layout import RANKS_PER_HOST, Array
from ._programs import COUNTERS, FROM_NEXT, FROM_PREVIOUS, TO_NEXT, TO_PREVIOUS

# The sigma of lasting differences between links' rates.
LINK_SPREAD = 0.03
GROUP_OF = np.array([*range(USED), *[PIPELINE] * (COUNTERS - USED)])  # by counter


class Links(NamedTuple):
    """By rank and counter, the rank at the other end; -1 where there is none on another host."""

    receivers: Array
    senders: Array

    def touching(self, rank: int) -> Array:
        """A mask like `receivers`, of the links that lead to or from a rank."""
        mask = self.receivers == rank
        mask[rank] = self.receivers[rank] >= 0
        return mask


def links_of(groups: Groups) -> Links:
    ranks = np.arange(len(groups.communicator))
    receivers, senders = np.full((2, len(ranks), COUNTERS), -1)
    for group, members in enumerate(groups.members[:USED]):
        if group != PIPELINE and len(members):
            # Each GPU's NIC has a ring of its own, which passes over the other members on its host.
            beside = int(np.count_nonzero(members[0] < RANKS_PER_HOST))
            receivers[members, group], senders[members, group] = (np.roll(members, by, 1) for by in (-beside, beside))
    earlier, later = groups.members[PIPELINE][:, :-1], groups.members[PIPELINE][:, 1:]
    receivers[earlier, TO_NEXT] = senders[earlier, FROM_NEXT] = later
    receivers[later, TO_PREVIOUS] = senders[later, FROM_PREVIOUS] = earlier
    for ends in (receivers, senders):
        ends[ends // RANKS_PER_HOST == ranks[:, None] // RANKS_PER_HOST] = -1
    return Links(receivers, senders)
