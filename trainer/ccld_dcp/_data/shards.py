"""Builds one rank's part of a pass: the samples are concatenated, then split evenly over the ranks with no padding."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from .._errors import TrainerError
from .samples import IGNORED, Sample, has_labels

Fields = dict[str, torch.Tensor]
# A processor that pads a batch's images with zeros gives one of these, by which the model drops the padding again.
_TRUE_SIZES = ("image_sizes", "pixel_attention_mask")


@dataclass(frozen=True)
class Shard:
    """One rank's part of one forward and backward pass."""

    grids: tuple[tuple[int, ...], ...]  # of all the pass's samples, in the order in which they are packed
    size: int  # how many ranks share the pass
    member: int  # this rank's index among them
    recomputed: int
    fields: Fields  # each of the shape (1, tokens, ...)
    labels: int  # the valid labels on this rank, over which its loss is summed
    whole: Fields = field(default_factory=dict)  # the per-sample fields of the samples that this rank holds rows of
    # A vision-language model places images in whole samples. These are their rows before and after this rank's.
    before: Fields = field(default_factory=dict)
    after: Fields = field(default_factory=dict)
    sample_ids: tuple[int, ...] = ()  # of the samples that this rank holds rows of
    kinds: frozenset[object] = frozenset()  # of those samples
    filler: bool = False  # a filler runs only for its collectives, and its loss has weight 0

    @property
    def counts(self) -> list[int]:
        """The number of tokens on each rank of the pass."""
        return cut(sum(map(math.prod, self.grids)), self.size)

    @property
    def pieces(self) -> list[int]:
        """The number of tokens that this rank holds of each of its samples."""
        return [rows.stop - rows.start for rows in rows_held(self.grids, self.size, self.member).values()]

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Shard":
        """Return a copy with each tensor changed, such as moved to a device."""
        fields, whole, before, after = (
            {name: change(each) for name, each in part.items()}
            for part in (self.fields, self.whole, self.before, self.after)
        )
        return dataclasses.replace(self, fields=fields, whole=whole, before=before, after=after)

    def pin_memory(self) -> "Shard":
        return self.mapped(torch.Tensor.pin_memory)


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
    grids: Sequence[tuple[int, ...]],
    samples: Mapping[int, Sample],
    size: int = 1,
    member: int = 0,
    recomputed: int = 0,
    ballast: Sequence[Sample] = (),
) -> Shard:
    """Build the inputs of rank number `member` of a pass. `samples` must include all that this rank holds rows of.

    `ballast` are further samples whose images the model encodes, and whose tokens it then drops.
    """
    held = rows_held(grids, size, member)
    fields = _joined([_rows(samples[place], rows) for place, rows in held.items()])
    encoded = [*(samples[place] for place in held), *ballast]
    labels = int((fields["labels"] != IGNORED).sum()) if has_labels(fields) else fields["position_ids"].shape[1]
    before: Fields = {}
    after: Fields = {}
    if any(sample.anchored is not None for sample in encoded):
        first, last = min(held), max(held)
        before = _joined([_rows(samples[first], slice(0, held[first].start))])
        rest = _rows(samples[last], slice(held[last].stop, samples[last].tokens))
        after = _joined([rest, *(_rows(sample, slice(0, sample.tokens)) for sample in ballast)])
    return Shard(tuple(grids), size, member, recomputed, fields, labels, _stacked(encoded), before, after)


def _rows(sample: Sample, rows: slice) -> Fields:
    coordinates = np.stack(np.unravel_index(np.arange(rows.start, rows.stop), sample.grid), axis=-1)
    positions = {"position_ids": torch.from_numpy(coordinates).squeeze(-1)}
    return positions | {name: each[rows] for name, each in sample.fields.items()}


def _joined(pieces: Sequence[Fields]) -> Fields:
    kinds = {frozenset((name, each.shape[1:]) for name, each in piece.items()) for piece in pieces}
    if len(kinds) > 1:
        odd = sorted({name for name, _ in frozenset.union(*kinds) - frozenset.intersection(*kinds)})
        raise TrainerError(f"The samples differ in {odd}. Give all the same fields, with rows of the same shape.")
    return {name: torch.cat([piece[name] for piece in pieces])[None] for name in pieces[0]}


def _stacked(samples: Sequence[Sample]) -> Fields:
    whole = {}
    for name in sorted({name for sample in samples for name in sample.whole}):
        parts = [sample.whole[name] for sample in samples if name in sample.whole]
        if len(shapes := sorted({tuple(part.shape[1:]) for part in parts})) > 1:
            sized = all(each.anchored is not None and each.whole.keys() & _TRUE_SIZES for each in samples if each.whole)
            if not sized or len(set(map(len, shapes))) > 1:
                raise TrainerError(
                    f"The samples' {name!r} have the shapes {shapes[0]} and {shapes[1]}. Pad them all to one shape."
                )
            parts = [_padded(part, list(map(max, *shapes))) for part in parts]
        whole[name] = torch.cat(parts)
    return whole


def _padded(rows: torch.Tensor, shape: list[int]) -> torch.Tensor:
    padded = rows.new_zeros(len(rows), *shape)
    padded[tuple(map(slice, rows.shape))] = rows
    return padded
