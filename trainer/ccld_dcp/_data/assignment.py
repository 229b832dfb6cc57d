"""One rank's part of a plan. It imports no torch, so that the planning process can work it out."""

import dataclasses
import hashlib
from dataclasses import dataclass

import numpy as np

from .._planning.plan import Placement, Plan


@dataclass(frozen=True)
class Assignment:
    """A step's plan, and all that one rank needs of it that takes a walk over the whole plan."""

    plan: Plan
    own: list[Placement]
    # Whether this rank's last pass is the last for all its ranks, so that it can reduce the gradients. Otherwise the
    # job could deadlock: a reduction that waits for a peer would be queued on this device ahead of the all-to-alls
    # that the peer is waiting for.
    ends_together: bool
    digest: bytes

    @classmethod
    def of(cls, plan: Plan, rank: int) -> "Assignment":
        own = plan.of_rank(rank)
        together = bool(own) and all(plan.of_rank(peer)[-1] is own[-1] for peer in own[-1].ranks)
        numbers: list[int] = []
        for each in plan.placements:
            numbers += each.ranks.start, each.ranks.stop, each.recomputed_layers, len(each.sample_ids), *each.sample_ids
        digest = hashlib.blake2b(np.array(numbers, np.int64).tobytes(), digest_size=8).digest()
        return cls(dataclasses.replace(plan), own, together, digest)  # the copy has no cached tables to be pickled
