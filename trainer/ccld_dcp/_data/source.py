"""Reads the samples and lengths of a data set that is indexed by number."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _randomness
from .._errors import TrainerError
from .._planning.costs import Grids
from .._world import World
from .examples import Examples, spread_over
from .layout import Layout
from .samples import Sample


@dataclass(frozen=True)
class Source:
    """The user's data set, with the seed and epoch that determine any randomness in its samples."""

    dataset: Any
    layout: Layout
    seed: int
    epoch: int

    def __post_init__(self) -> None:
        if not is_indexed(self.dataset) or isinstance(self.dataset, Mapping):
            raise TrainerError(
                "The data set needs len() and indexing by number, or must yield single samples anew in each loop, "
                f"and is a {type(self.dataset).__name__}. Pass a list, a Dataset or an IterableDataset, with no "
                "DataLoader or sampler around it. Call a generator function in an IterableDataset's __iter__."
            )
        if not len(self.dataset):
            raise TrainerError("The data set is empty.")

    def read(self, index: int) -> Sample:
        """Read one sample. First reseed the global generators, so that ranks that share it draw the same noise."""
        _randomness.reseed("sample", self.seed, self.epoch, index)
        item = self.dataset[index]
        try:
            return self.layout.read(item)
        except TrainerError as error:
            raise TrainerError(f"Sample {index} {error}") from None

    def examples(self, needed: list[int]) -> Examples:
        """Read the samples that the model is checked and profiled on. They are the same on every rank."""
        with _randomness.preserved():
            return Examples.of(map(self.read, dict.fromkeys([*needed, *spread_over(len(self.dataset))])))

    def read_grids(self, world: World, lengths: Any) -> tuple[Grids, list[int]]:
        """Return every sample's grid, and the first sample of each kind. With `lengths`, no kind is known.

        Without `lengths`, each rank reads a part. An error is raised on every rank.
        """
        count = len(self.dataset)
        found: Any = []
        kinds: dict[tuple[str, ...], int] = {}
        try:
            if lengths is None:
                with _randomness.preserved():
                    for index in range(world.rank, count, world.size):
                        sample = self.read(index)
                        found.append(sample.grid)
                        kinds.setdefault(sample.kind, index)
            else:
                grids = _given(lengths, count)
        except TrainerError as error:
            found = error
        parts, all_kinds = gather_scans(world, count, found, kinds)
        if lengths is not None:
            return grids, []
        if len({len(grid) for part in parts for grid in part}) > 1:
            raise TrainerError("The samples' grids differ in their number of axes. Give an image the grid (1, tokens).")
        grids = np.empty((count, len(parts[0][0])), np.int64)
        for rank, part in enumerate(parts[:count]):
            grids[rank :: world.size] = part
        firsts = {kind: min(each.get(kind, count) for each in all_kinds) for kind in set().union(*all_kinds)}
        return grids, sorted(firsts.values())


def is_indexed(dataset: Any) -> bool:
    return isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")


def gather_scans(world: World, count: int, found: Any, kinds: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return every rank's `found` and `kinds`, from its part of a data set of `count` samples.

    If any rank found a `TrainerError`, or has another count, raise on all of them.
    """
    counts, parts, all_kinds = zip(*world.gather((count, found, kinds)), strict=True)
    if len(set(counts)) > 1:
        raise TrainerError(
            f"The ranks' data sets have from {min(counts)} to {max(counts)} samples. "
            "Give every rank the whole data set: the plan divides it."
        )
    for part in parts:
        if isinstance(part, TrainerError):
            raise part
    return parts, all_kinds


def _given(lengths: Any, count: int) -> Grids:
    try:
        grids = np.asarray(lengths)
    except ValueError:
        grids = np.empty(0)
    if grids.ndim not in (1, 2) or len(grids) != count or grids.dtype.kind not in "iu" or not grids.size:
        raise TrainerError(f"lengths must hold a whole number, or a grid, for each of the {count} samples.")
    grids = grids.reshape(count, -1).astype(np.int64)
    if (empty := np.flatnonzero(grids.min(axis=1) < 1)).size:
        raise TrainerError(f"Sample {empty[0]} has no tokens, according to `lengths`. Leave it out of the data set.")
    return grids
