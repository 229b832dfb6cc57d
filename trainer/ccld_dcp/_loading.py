"""Plans each step and reads this rank's part of it, in DataLoader workers where there are any."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ccld_dcp import _randomness, _shards
from ccld_dcp._costs import Costs, Exchange, Grids
from ccld_dcp._errors import TrainerError
from ccld_dcp._plan import Placement, Plan
from ccld_dcp._samples import Sample, Source
from ccld_dcp._shards import Shard


@dataclass(frozen=True)
class Load:
    """One step, as one rank has to run it."""

    sample_ids: list[int]
    plan: Plan
    plan_digest: int
    shards: list[Shard]
    computing_seconds: float  # as planned, without the exchanges

    def pin_memory(self) -> "Load":
        """DataLoader calls this."""
        return dataclasses.replace(self, shards=[shard.pin_memory() for shard in self.shards])


@dataclass(frozen=True)
class Loads(torch.utils.data.Dataset[Load]):
    """An item for each step of an epoch."""

    source: Source
    grids: Grids
    costs: Costs
    rank: int
    filler: Shard
    reduces_in_backward: bool
    planner: Callable[[int], tuple[list[int], Plan]]  # a step's samples and plan, by its place in the epoch

    def __getitem__(self, index: int) -> Load:
        sample_ids, plan = self.planner(index)
        own = plan.of_rank(self.rank)
        with _randomness.kept():
            shards = [self._shard(placement) if placement.sample_ids else self.filler for placement in own]
        if self.reduces_in_backward and not plan.lockstep and not _ends_together(plan, own):
            shards.append(self.filler)
        places = [(each.ranks.start, each.ranks.stop, each.recomputed_layers) for each in plan.placements]
        placed = np.concatenate([np.ravel(places), *(each.sample_ids for each in plan.placements)]).astype(np.int64)
        digest = _randomness.digest(placed.tobytes(), self.source.seed, self.source.epoch, index)
        return Load(sample_ids, plan, digest, shards, sum(map(self._computing_seconds, shards)))

    def read(self, steps: Sequence[int], workers: int, pinned: bool) -> Iterator[Load]:
        yield from torch.utils.data.DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            collate_fn=_as_it_is,
            num_workers=workers,
            pin_memory=pinned,
            generator=torch.Generator(),  # or it would draw from the user's
        )

    def _shard(self, placement: Placement) -> Shard:
        # Samples of one shape lie side by side, so that one kernel attends to them all.
        ids = sorted(placement.sample_ids, key=lambda index: self.grids[index].tolist())
        grids = [tuple(self.grids[index].tolist()) for index in ids]
        size, member = len(placement.ranks), placement.ranks.index(self.rank)
        samples = {place: self._sample(ids[place], grids[place]) for place in _shards.touched(grids, size, member)}
        return _shards.shard_of(grids, samples, size, member, placement.recomputed_layers)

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
    """Whether the reduction can ride on this rank's last pass.

    Where another member goes on afterwards, it cannot: a reduction that waits for that member would stand, on the
    same device, before the exchanges that the member is waiting for.
    """
    return bool(own) and all(plan.of_rank(rank)[-1] is own[-1] for rank in own[-1].ranks)


def _as_it_is(load: Any) -> Any:
    return load
