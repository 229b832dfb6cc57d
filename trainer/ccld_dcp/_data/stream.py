"""Reads a data set that can only be iterated, and cuts it into steps in its own order. Every rank reads all of it."""

import ast
import copy
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _randomness
from .._errors import TrainerError
from .._planning.costs import Grids
from .frozen import FrozenSample
from .layout import Layout
from .loading import Draw, in_workers
from .source import is_indexed

_log = logging.getLogger("ccld_dcp")
# A stream's own state may not resume it exactly: that of `datasets` loses a shuffle buffer. So it is taken once in this
# many samples, and a resumed stream must give at least this many again before it is trusted.
_MARK_SAMPLES = 64
_MAX_MARK_CHARACTERS = 2**18  # a larger state would take longer to write down than its samples take to read


class Bookmark(NamedTuple):
    """A place in a stream, and what it takes to find it again."""

    place: int = 0  # how many samples come before it
    digest: str = ""  # of those samples
    mark: str = ""  # an earlier place, its digest and the stream's own state there, as a Python literal


@dataclass(frozen=True)
class Chunk:
    """The consecutive samples of one step."""

    samples: list[FrozenSample]
    grids: Grids
    kinds: dict[tuple[str, ...], int]  # the place of the first sample of each kind
    end: Bookmark
    last: bool

    @property
    def places(self) -> range:
        return range(self.end.place - len(self.samples), self.end.place)

    def draw(self, seed: int, epoch: int, index: int) -> Draw:
        first = self.places.start
        return Draw(
            *(np.arange(first, self.end.place), self.grids, seed, epoch, index),
            grid_of=lambda place: self.grids[place - first],
            read=lambda place: self.samples[place - first].thawed(),
        )


def is_stream(dataset: Any) -> bool:
    """Return whether `dataset` is to be iterated and not indexed. An iterator would be empty in the second epoch."""
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return True
    refused = isinstance(dataset, Iterator | Mapping | torch.utils.data.DataLoader)
    return isinstance(dataset, Iterable) and not is_indexed(dataset) and not refused


@dataclass(frozen=True)
class Stream(torch.utils.data.IterableDataset[Chunk | TrainerError]):
    """One epoch of the user's stream, as chunks. A refused sample ends it, with the error as the last item."""

    dataset: Any
    layout: Layout
    seed: int
    epoch: int
    tokens_per_step: int
    start: Bookmark | None = None  # where to start, by the stream's own state. If that fails, there are no chunks.

    def chunks(self, workers: int) -> Iterator[Chunk | TrainerError]:
        """Yield the chunks. Only one worker reads them, since each further one would have to read all of them too."""
        try:
            yield from in_workers(self, 1) if workers else self
        except TrainerError as error:
            yield error

    def __iter__(self) -> Iterator[Chunk | TrainerError]:
        # A stream that sees that it is in a worker splits or seeds itself in another way. Torch has no public switch.
        torch.utils.data._utils.worker._worker_info = None
        chunks = self._cut()
        while True:
            try:
                with _randomness.preserved():
                    chunk = next(chunks)
            except StopIteration:
                return
            except TrainerError as error:
                yield error
            else:
                yield chunk

    def _cut(self) -> Iterator[Chunk]:
        samples = self._resumed(self.start) if self.start else self._read(self.dataset, Bookmark())
        held: list[FrozenSample] = []
        kinds: dict[tuple[str, ...], int] = {}
        tokens, end = 0, Bookmark()
        for sample, kind, after in samples:
            if held and len(sample.grid) != len(held[0].grid):
                raise TrainerError(
                    f"The grids of samples {end.place - 1} and {end.place} differ in their number of axes. "
                    "Give an image the grid (1, tokens)."
                )
            if held and tokens + math.prod(sample.grid) > self.tokens_per_step:
                yield Chunk(held, np.array([each.grid for each in held], np.int64), kinds, end, last=False)
                held, kinds, tokens = [], {}, 0
            held.append(sample)
            kinds.setdefault(kind, after.place - 1)
            tokens, end = tokens + math.prod(sample.grid), after
        if held:
            yield Chunk(held, np.array([each.grid for each in held], np.int64), kinds, end, last=True)

    def _read(self, dataset: Any, at: Bookmark, state: Any = None) -> Iterator["_Read"]:
        """Yield each sample from `at` on, which is the start or where the stream had the state `state`."""
        _randomness.reseed("stream", self.seed, self.epoch)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(self.epoch)
        if at.place:
            dataset.load_state_dict(state)
        items, digest = iter(dataset), at.digest
        older, newer, marking = "", at.mark, hasattr(dataset, "load_state_dict")
        for place in itertools.count(at.place):
            _randomness.reseed("sample", self.seed, self.epoch, place)
            try:
                sample = self.layout.read(next(items))
            except StopIteration:
                return
            except TrainerError as error:
                raise TrainerError(f"Sample {place} {error}") from None
            frozen = FrozenSample.of(sample)
            digest = frozen.digest(digest)
            if marking and (place + 1) % _MARK_SAMPLES == 0:
                older, newer = newer, _mark(dataset, place + 1, digest, check=not newer)
                marking = bool(newer)
            yield _Read(frozen, sample.kind, Bookmark(place + 1, digest, older))

    def _resumed(self, start: Bookmark) -> Iterator["_Read"]:
        """Return the samples from `start` on, or none if the stream's own state does not lead there."""
        try:
            place, digest, state = ast.literal_eval(start.mark)
            # Load it into a copy. `datasets` would keep the state, and start from it in every later loop.
            samples = self._read(copy.deepcopy(self.dataset), Bookmark(place, digest, start.mark), state)
            if next(itertools.islice(samples, start.place - place - 1, None)).after.digest == start.digest:
                return samples
            reason = "it then gave other samples"
        except Exception as error:  # whatever is wrong with the stream's own methods, skipping still works
            reason = repr(error)
        _log.info("The stream's own state does not resume it (%s). Skipping %d samples.", reason, start.place)
        return iter(())

    def starting_at(self, start: Bookmark) -> "Stream":
        return dataclasses.replace(self, start=start)


class _Read(NamedTuple):
    sample: FrozenSample
    kind: tuple[str, ...]
    after: Bookmark


def _mark(dataset: Any, place: int, digest: str, check: bool) -> str:
    """Return the stream's own state as `Bookmark.mark`, or "" if it is large or not made of plain values."""
    try:
        text = repr((place, digest, dataset.state_dict()))
        if len(text) > _MAX_MARK_CHARACTERS:
            return ""
        if check:
            ast.literal_eval(text)
    except Exception:  # a wrapper may have the method, and the stream inside it not
        return ""
    return text
