"""Plans each step and reads this rank's samples for it, in DataLoader workers if the user asked for any."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _randomness
from .._errors import TrainerError
from .._planning.costs import Costs, Exchange, Grids
from .._planning.plan import Placement, Plan
from .._planning.planner import plan_step
from .assignment import Assignment
from .examples import Examples
from .planning_ahead import STEPS_AHEAD, Planning, PlanningAhead
from .samples import Sample
from .shards import Shard, rows_held
from .source import Source

_Item = TypeVar("_Item")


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
class Draw:
    """The samples that were drawn for one step."""

    sample_ids: NDArray[np.int64]
    grids: Grids
    seed: int
    epoch: int
    index: int  # of the step in its epoch
    grid_of: Callable[[int], NDArray[np.int64]]  # both take a sample's id
    read: Callable[[int], Sample]


@dataclass(frozen=True)
class StepLoader:
    """Plans a step, and builds this rank's passes in it."""

    costs: Costs
    rank: int
    world_size: int
    examples: Examples
    filler: Shard
    reduces_in_backward: bool
    lockstep: bool

    def planning(self, draw: Draw) -> Planning:
        ids, turn = draw.sample_ids.tolist(), draw.epoch + draw.index
        return partial(plan_step, ids, draw.grids, self.costs, self.world_size, lockstep=self.lockstep, turn=turn)

    def assign(self, draws: Sequence[Draw], ahead: PlanningAhead) -> Assignment:
        """Return this rank's part of the plan for the first of `draws`, and have the others planned while it runs."""
        return ahead.assign([((draw.index, self.costs), partial(self.planning, draw)) for draw in draws])

    def load(self, draw: Draw, assigned: Assignment) -> LoadedStep:
        with _randomness.preserved():
            shards = [self._shard(draw, each) if each.sample_ids else self.filler for each in assigned.own]
        if self.reduces_in_backward and not assigned.plan.lockstep and not assigned.ends_together:
            shards.append(self.filler)
        digest = _randomness.digest(assigned.digest, draw.seed, draw.epoch, draw.index)
        seconds = sum(map(self._computing_seconds, shards))
        return LoadedStep(draw.sample_ids.tolist(), assigned.plan, digest, shards, seconds)

    def _shard(self, draw: Draw, placement: Placement) -> Shard:
        # Put samples of the same shape side by side, so that one attention kernel handles them all.
        ids = sorted(placement.sample_ids, key=lambda index: draw.grid_of(index).tolist())
        grids = [tuple(draw.grid_of(index).tolist()) for index in ids]
        size, member = len(placement.ranks), placement.ranks.index(self.rank)
        samples = {place: draw.read(ids[place]) for place in rows_held(grids, size, member)}
        return self.examples.shard(grids, samples, size, member, placement.recomputed_layers, ids)

    def _computing_seconds(self, shard: Shard) -> float:
        alone = dataclasses.replace(self.costs, exchanges={shard.size: Exchange(0, 0)})
        pairs = [float(mask.pairs(np.array(shard.grids)).sum()) for mask in alone.masks]
        return alone.seconds(sum(shard.counts), pairs, shard.size, shard.recomputed, samples=len(shard.grids))


@dataclass(frozen=True)
class IndexedSteps:
    """The steps of one epoch of a data set that is indexed by number."""

    source: Source
    grids: Grids
    sample_ids: list[NDArray[np.int64]]  # of each step

    def draw(self, index: int) -> Draw:
        ids, source = self.sample_ids[index], self.source
        return Draw(ids, self.grids[ids], source.seed, source.epoch, index, self.grids.__getitem__, self._sample)

    def read(self, loader: StepLoader, first: int, workers: int, pinned: bool) -> Iterator[LoadedStep]:
        indices = range(first, len(self.sample_ids))
        if workers:
            yield from in_workers(_Loads(self, loader), workers, sampler=indices, pin_memory=pinned)
            return
        with PlanningAhead(loader.rank, loader.world_size) as ahead:
            for draws in with_next(map(self.draw, indices), STEPS_AHEAD):
                yield loader.load(draws[0], loader.assign(draws, ahead))

    def _sample(self, index: int) -> Sample:
        sample, grid = self.source.read(index), self.grids[index].tolist()
        if list(sample.grid) != grid:
            raise TrainerError(
                f"Sample {index} has the length {list(sample.grid)}, but was planned at {grid}. "
                "Correct lengths, and keep each sample's length the same throughout an epoch."
            )
        return sample


@dataclass(frozen=True)
class _Loads(torch.utils.data.Dataset[LoadedStep | TrainerError]):
    steps: IndexedSteps
    loader: StepLoader

    def __getitem__(self, index: int) -> LoadedStep | TrainerError:
        try:
            draw = self.steps.draw(index)
            assigned = Assignment.of(self.loader.planning(draw)(), self.loader.rank)
            return self.loader.load(draw, assigned.packed())
        except TrainerError as error:
            return error


def with_next(items: Iterator[_Item], count: int) -> Iterator[list[_Item]]:
    """Yield each item in a list with the `count` that follow it, or as many as do."""
    window = list(itertools.islice(items, count + 1))
    while window:
        yield window
        window = [*window[1:], *itertools.islice(items, 1)]


def in_workers(dataset: torch.utils.data.Dataset[Any], workers: int, **options: Any) -> Iterator[Any]:
    """Yield the items that DataLoader workers read, and raise one that is a `TrainerError`.

    An error that a worker raised would arrive with its message buried in that worker's traceback.
    """
    for item in torch.utils.data.DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        generator=torch.Generator(),  # otherwise DataLoader would advance the user's generator
        **options,
    ):
        if isinstance(item, TrainerError):
            raise item
        yield item


def _unchanged(load: Any) -> Any:
    return load
