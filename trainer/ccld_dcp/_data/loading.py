"""Plans each step and reads this rank's samples for it, in DataLoader workers if the user asked for any."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _randomness
from .._errors import TrainerError
from .._planning.costs import Costs, Exchange, Grids
from .._planning.plan import Placement, Plan
from .._planning.planner import plan_step
from .examples import Examples
from .samples import Sample
from .shards import Shard, rows_held
from .source import Source


@dataclass(frozen=True)
class LoadedStep:
    """One step's plan, and the data of the passes that this rank runs in it."""

    sample_ids: list[int]
    plan: Plan
    plan_digest: int
    shards: list[Shard]
    computing_seconds: float  # as planned, without the all-to-alls

    def pin_memory(self) -> "LoadedStep":
        """Return a copy in pinned memory. DataLoader calls this method by name."""
        return dataclasses.replace(self, shards=[shard.pin_memory() for shard in self.shards])


@dataclass(frozen=True)
class StepLoader(torch.utils.data.Dataset[LoadedStep]):
    """A data set whose items are the steps of one epoch, each planned and loaded for this rank."""

    source: Source
    grids: Grids
    steps: list[NDArray[np.int64]]  # the samples of each step
    costs: Costs
    rank: int
    world_size: int
    examples: Examples
    filler: Shard
    reduces_in_backward: bool
    lockstep: bool

    def __getitem__(self, index: int) -> LoadedStep:
        sample_ids, grids, turn = self.steps[index].tolist(), self.grids[self.steps[index]], self.source.epoch + index
        plan = plan_step(sample_ids, grids, self.costs, self.world_size, lockstep=self.lockstep, turn=turn)
        own = plan.of_rank(self.rank)
        with _randomness.preserved():
            shards = [self._shard(placement) if placement.sample_ids else self.filler for placement in own]
        if self.reduces_in_backward and not plan.lockstep and not _ends_together(plan, own):
            shards.append(self.filler)
        places = [(each.ranks.start, each.ranks.stop, each.recomputed_layers) for each in plan.placements]
        placed = np.concatenate([np.ravel(places), *(each.sample_ids for each in plan.placements)]).astype(np.int64)
        digest = _randomness.digest(placed.tobytes(), self.source.seed, self.source.epoch, index)
        return LoadedStep(sample_ids, plan, digest, shards, sum(map(self._computing_seconds, shards)))

    def read(self, steps: Sequence[int], workers: int, pinned: bool) -> Iterator[LoadedStep]:
        yield from torch.utils.data.DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=pinned,
            generator=torch.Generator(),  # otherwise DataLoader would advance the user's generator
        )

    def _shard(self, placement: Placement) -> Shard:
        # Put samples of the same shape side by side, so that one attention kernel handles them all.
        ids = sorted(placement.sample_ids, key=lambda index: self.grids[index].tolist())
        grids = [tuple(self.grids[index].tolist()) for index in ids]
        size, member = len(placement.ranks), placement.ranks.index(self.rank)
        samples = {place: self._sample(ids[place], grids[place]) for place in rows_held(grids, size, member)}
        return self.examples.shard(grids, samples, size, member, placement.recomputed_layers, ids)

    def _sample(self, index: int, grid: tuple[int, ...]) -> Sample:
        sample = self.source.read(index)
        if sample.grid != grid:
            raise TrainerError(
                f"Sample {index} has the length {list(sample.grid)}, but was planned at {list(grid)}. "
                "Correct lengths, and keep each sample's length the same throughout an epoch."
            )
        return sample

    def _computing_seconds(self, shard: Shard) -> float:
        alone = dataclasses.replace(self.costs, exchanges={shard.size: Exchange(0, 0)})
        pairs = [float(mask.pairs(np.array(shard.grids)).sum()) for mask in alone.masks]
        return alone.seconds(sum(shard.counts), pairs, shard.size, shard.recomputed)


def _ends_together(plan: Plan, own: list[Placement]) -> bool:
    """Return whether this rank's last pass is the last for all its ranks, so that it can reduce the gradients.

    Otherwise the job could deadlock: a reduction that waits for a peer would be queued on this device ahead of the
    all-to-alls that the peer is waiting for.
    """
    return bool(own) and all(plan.of_rank(rank)[-1] is own[-1] for rank in own[-1].ranks)


def _unchanged(load: Any) -> Any:
    return load
