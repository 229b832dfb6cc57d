"""Presents a data set and its collator as the samples that `run.steps` takes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _randomness
from .._data.order import draw_steps
from .._data.source import gather_scans
from .._errors import TrainerError
from .._world import World
from ._collating import Collator, check_apart, samples_of

_PROBED_ITEMS = 4  # enough for their lengths to differ


class Collated:
    """A data set, and the collator that each of its items goes through."""

    def __init__(self, dataset: Any, collator: Collator) -> None:
        self.dataset, self._collator = dataset, collator

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


class Indexed(Collated):
    """The samples of a data set that has a length. The ranks read it once, a part each, to learn their lengths."""

    def __init__(self, dataset: Any, collator: Collator, world: World) -> None:
        super().__init__(dataset, collator)
        count = len(dataset)
        self._keys: set[frozenset[str]] = set()
        found: Any
        try:
            with _randomness.preserved():
                found = [self._lengths(index) for index in range(world.rank, count, world.size)]
                if count:
                    check_apart([dataset[index] for index in range(min(count, _PROBED_ITEMS))], collator)
        except TrainerError as error:
            found = error
        parts, keys = gather_scans(world, count, found, self._keys)
        # If only some samples have images, the run must read them all to find one of each kind.
        self.alike = len(set().union(*keys)) == 1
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
            samples = samples_of(self.dataset[index], self._collator)
        except TrainerError as error:
            raise TrainerError(f"Item {index} of the data set: {error}") from None
        self._keys.update(map(frozenset, samples))
        return [len(sample["input_ids"]) for sample in samples]


class Streamed(Collated):
    """The samples of a streaming data set."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        first = []
        for place, item in enumerate(self.dataset):
            if place < _PROBED_ITEMS:
                first.append(item)
                with _randomness.preserved():
                    check_apart(first, self._collator)
            yield from samples_of(item, self._collator)

    def state_dict(self) -> Any:
        """Return the stream's own state. If it has none, or is within a packed item, the run resumes by skipping."""
        return self.dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.dataset.load_state_dict(state)
