"""One rank's part of a plan. It imports no torch, so that the planning process can work it out."""

import dataclasses
import hashlib
import pickle
from dataclasses import dataclass
from functools import cached_property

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
        return cls(plan, own, together, digest)

    def packed(self) -> "Assignment":
        """Return a copy that costs the process that receives it almost nothing to unpickle."""
        plan, whole = object.__new__(_PackedPlan), self.plan
        vars(plan).update(world_size=whole.world_size, lockstep=whole.lockstep, seconds=whole.seconds)
        vars(plan).update(pickled=pickle.dumps(whole.placements))
        return dataclasses.replace(self, plan=plan)


class _PackedPlan(Plan):
    """A plan whose thousands of placements are unpickled only if the user looks at them."""

    pickled: bytes

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        return tuple(pickle.loads(self.pickled))

    def __eq__(self, other: object) -> bool:
        return Plan(self.world_size, self.placements, self.lockstep) == other

    __hash__ = Plan.__hash__
