"""NCCL's network links between simulated hosts: a ring for each communicator, and links between pipeline stages."""

from typing import NamedTuple

import numpy as np

from ..timing.layout import RANKS_PER_HOST, Array
from .groups import PIPELINE, USED, Groups
from .programs import COUNTERS, FROM_NEXT, FROM_PREVIOUS, TO_NEXT, TO_PREVIOUS

# The standard deviation of the permanent differences between link rates.
LINK_SPREAD = 0.03
GROUP_OF = np.array([*range(USED), *[PIPELINE] * (COUNTERS - USED)])  # by counter


class Links(NamedTuple):
    """The rank at the other end of each link, by rank and counter. It is -1 if there is no link to another host."""

    receivers: Array
    senders: Array

    def touching(self, rank: int) -> Array:
        """Return a mask, shaped like `receivers`, of the links to or from a rank."""
        mask = self.receivers == rank
        mask[rank] = self.receivers[rank] >= 0
        return mask


def links_of(groups: Groups) -> Links:
    ranks = np.arange(len(groups.communicator))
    receivers, senders = np.full((2, len(ranks), COUNTERS), -1)
    for group, members in enumerate(groups.members[:USED]):
        if group != PIPELINE and len(members):
            # Each GPU's NIC has its own ring, which skips the other members on the same host.
            beside = int(np.count_nonzero(members[0] < RANKS_PER_HOST))
            receivers[members, group], senders[members, group] = (np.roll(members, by, 1) for by in (-beside, beside))
    earlier, later = groups.members[PIPELINE][:, :-1], groups.members[PIPELINE][:, 1:]
    receivers[earlier, TO_NEXT] = senders[earlier, FROM_NEXT] = later
    receivers[later, TO_PREVIOUS] = senders[later, FROM_PREVIOUS] = earlier
    for ends in (receivers, senders):
        ends[ends // RANKS_PER_HOST == ranks[:, None] // RANKS_PER_HOST] = -1
    return Links(receivers, senders)
