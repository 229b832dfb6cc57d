"""Builds one rank's part of a pass: the samples are concatenated, then split evenly over the ranks with no padding."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .._errors import TrainerError
from .samples import IGNORED, Sample, has_labels

# The length of a filler pass. One token would be enough, but a model may squeeze away a dimension of size 1.
_FILLER_TOKENS = 2


@dataclass(frozen=True)
class Shard:
    """One rank's part of one forward and backward pass."""

    grids: tuple[tuple[int, ...], ...]  # of all the pass's samples, in the order in which they are packed
    size: int  # how many ranks share the pass
    member: int  # this rank's index among them
    recomputed: int
    fields: dict[str, torch.Tensor]  # each of the shape (1, tokens, ...)
    labels: int  # the valid labels on this rank, over which its loss is summed
    filler: bool = False  # a filler runs only for its collectives, and its loss has weight 0

    @property
    def counts(self) -> list[int]:
        """The number of tokens on each rank of the pass."""
        return cut(sum(map(math.prod, self.grids)), self.size)

    def pin_memory(self) -> "Shard":
        return dataclasses.replace(self, fields={name: field.pin_memory() for name, field in self.fields.items()})


def cut(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def spans(counts: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def rows_held(grids: Sequence[tuple[int, ...]], size: int, member: int) -> dict[int, slice]:
    """Return the rows of each sample that rank number `member` of a pass holds, by the sample's index in `grids`."""
    samples = spans([math.prod(grid) for grid in grids])
    held = spans(cut(samples[-1].stop, size))[member]
    return {
        place: slice(max(held.start, rows.start) - rows.start, min(held.stop, rows.stop) - rows.start)
        for place, rows in enumerate(samples)
        if rows.start < held.stop and held.start < rows.stop
    }


def shard_of(
    grids: Sequence[tuple[int, ...]], samples: dict[int, Sample], size: int = 1, member: int = 0, recomputed: int = 0
) -> Shard:
    """Build the inputs of rank number `member` of a pass. `samples` must include all that this rank holds rows of."""
    pieces = []
    for place, rows in rows_held(grids, size, member).items():
        coordinates = np.stack(np.unravel_index(np.arange(rows.start, rows.stop), grids[place]), axis=-1)
        positions = {"position_ids": torch.from_numpy(coordinates).squeeze(-1)}
        pieces.append(positions | {name: field[rows] for name, field in samples[place].fields.items()})
    kinds = {frozenset((name, field.shape[1:]) for name, field in piece.items()) for piece in pieces}
    if len(kinds) > 1:
        odd = sorted({name for name, _ in frozenset.union(*kinds) - frozenset.intersection(*kinds)})
        raise TrainerError(f"The samples differ in {odd}. Give all the same fields, with rows of the same shape.")
    fields = {name: torch.cat([piece[name] for piece in pieces])[None] for name in pieces[0]}
    labels = int((fields["labels"] != IGNORED).sum()) if has_labels(fields) else fields["position_ids"].shape[1]
    return Shard(tuple(grids), size, member, recomputed, fields, labels)


def synthetic_shard(
    template: Sample, grids: Sequence[tuple[int, ...]], size: int = 1, member: int = 0, recomputed: int = 0
) -> Shard:
    """Build one rank's part of a pass over synthetic samples, which repeat `template` in the shapes `grids`."""
    samples = {place: template.resized(grids[place]) for place in rows_held(grids, size, member)}
    return shard_of(grids, samples, size, member, recomputed)


def filler_shard(template: Sample, max_tokens: int) -> Shard:
    grid = shrunk(template.grid, max(1, min(_FILLER_TOKENS, max_tokens)))
    return dataclasses.replace(synthetic_shard(template, [grid]), labels=0, filler=True)


def shrunk(grid: Sequence[int], tokens: int, first: int | None = None) -> tuple[int, ...]:
    """Shrink a grid to at most `tokens` tokens: along the axis `first` while that is possible, and otherwise evenly."""
    extents = [int(extent) for extent in grid]
    while (excess := math.prod(extents) / tokens) > 1:
        if first is not None and extents[first] > 1:
            extents[first] = max(1, int(extents[first] / excess))
        else:
            longest = extents.index(max(extents))
            extents[longest] = max(1, int(extents[longest] / min(excess, 2)))
    return tuple(extents)
