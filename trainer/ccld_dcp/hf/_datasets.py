"""Presents a data set and its collator as the samples that `run.steps` takes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .. import _randomness
from .._data.order import draw_steps
from .._errors import TrainerError
from .._world import World
from ._collating import Collator, check_apart, samples_of

_PROBED_ITEMS = 4  # enough for their lengths to differ


class Indexed(torch.utils.data.Dataset[dict[str, Any]]):
    """The samples of a data set that has a length. The ranks read it once, a part each, to learn their lengths."""

    def __init__(self, dataset: Any, collator: Collator, world: World) -> None:
        self.dataset, self._collator = dataset, collator
        count = len(dataset)
        found: Any
        try:
            with _randomness.preserved():
                found = [self._lengths(index) for index in range(world.rank, count, world.size)]
                if count:
                    check_apart([dataset[index] for index in range(min(count, _PROBED_ITEMS))], collator)
        except TrainerError as error:
            found = error
        counts, parts = zip(*world.gather((count, found)), strict=True)
        if len(set(counts)) > 1:
            raise TrainerError(
                f"The ranks' data sets have from {min(counts)} to {max(counts)} items. Give every rank the whole one."
            )
        for part in parts:
            if isinstance(part, TrainerError):
                raise part
        by_item = [parts[index % world.size][index // world.size] for index in range(count)]
        self.lengths = np.fromiter(itertools.chain.from_iterable(by_item), np.int64)
        self._firsts = np.cumsum([0, *map(len, by_item)])  # the number of each item's first sample
        if not len(self):
            raise TrainerError("The data set is empty.")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> dict[str, Any]:
        index = int(np.searchsorted(self._firsts, number, side="right")) - 1
        samples = samples_of(self.dataset[index], self._collator)
        if len(samples) != self._firsts[index + 1] - self._firsts[index]:
            raise TrainerError(f"Item {index} gives another number of samples each time. Split it in the data set.")
        return samples[number - int(self._firsts[index])]

    def count_steps(self, tokens_per_step: int, seed: int, epoch: int) -> int:
        """Return the number of steps in an epoch. It depends on the order, because a step holds whole samples."""
        return len(draw_steps(self.lengths, tokens_per_step, seed, epoch))

    def schedule(self, tokens_per_step: int, seed: int, epochs: float, max_steps: int) -> tuple[int, int]:
        """Return how many epochs a training begins and how many steps it runs. A positive `max_steps` decides."""
        epoch = steps = 0
        while steps < max_steps if max_steps > 0 else epoch < epochs:
            count = self.count_steps(tokens_per_step, seed, epoch)
            steps += min(count, max_steps - steps) if max_steps > 0 else math.ceil(min(1, epochs - epoch) * count)
            epoch += 1
        return epoch, steps

    def _lengths(self, index: int) -> list[int]:
        _randomness.reseed("item", index)
        try:
            return [len(sample["input_ids"]) for sample in samples_of(self.dataset[index], self._collator)]
        except TrainerError as error:
            raise TrainerError(f"Item {index} of the data set: {error}") from None


class Streamed(torch.utils.data.IterableDataset[dict[str, Any]]):
    """The samples of a streaming data set."""

    def __init__(self, dataset: Any, collator: Collator) -> None:
        self.dataset, self._collator = dataset, collator

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for item in self.dataset:
            yield from samples_of(item, self._collator)
