"""A validated sample, and the shorter and longer ones that the check and the profile make of it."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

IGNORED = -100  # a label that the loss ignores, as in PyTorch


@dataclass(frozen=True)
class Sample:
    grid: tuple[int, ...]
    fields: dict[str, torch.Tensor]  # each with a row for every token
    # The fields of the sample as a whole, such as its caption or images. A batch joins them along their first axis.
    whole: dict[str, torch.Tensor] = field(default_factory=dict)
    # The rows that stand for an image or a sound. The model needs them all, with `whole`.
    anchored: torch.Tensor | None = None

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def names(self) -> list[str]:
        return sorted([*self.fields, *self.whole])

    @property
    def kind(self) -> tuple[str, ...]:
        """The fields' names, and the shapes that must be alike. Other kinds take other paths through a model."""
        shapes = [f"{list(each.shape[1:])}" for each in self.whole.values() if self.anchored is None]
        return (*self.names, *shapes)

    def resized(self, grid: tuple[int, ...]) -> "Sample":
        """Return a synthetic sample of shape `grid` that repeats this sample's rows, with every label valid."""
        rows = torch.arange(math.prod(grid))
        if self.anchored is None:
            return self._of_rows(grid, rows % self.tokens)
        copies = len(rows) // self.tokens  # an image is repeated whole or not at all, and text fills the rest
        text = self.tokens - 1 - int(self.anchored.flip(0).int().argmin())
        made = self._of_rows(grid, torch.where(rows < copies * self.tokens, rows % self.tokens, text))
        whole = {name: torch.cat([each] * copies) for name, each in self.whole.items()} if copies else {}
        return dataclasses.replace(made, whole=whole, anchored=made.anchored if copies else None)

    def cropped(self, tokens: int) -> "Sample":
        """Return about `tokens` rows from all over the sample, and its images. Every label is valid."""
        grid = shrunk(self.grid, tokens)
        rows = torch.arange(self.tokens).view(self.grid)
        for axis, (count, extent) in enumerate(zip(grid, self.grid, strict=True)):
            rows = rows.index_select(axis, torch.arange(count) * (extent - 1) // max(1, count - 1))
        rows = rows.flatten()
        for each in self.fields.values() if self.anchored is None else ():
            if each.ndim == 1 and each.any() and not each[rows].any():  # such as a mask for the loss
                rows[len(rows) // 2] = each.nonzero()[0, 0]
        if self.anchored is None:
            return self._of_rows(grid, rows)
        kept = self.anchored | self.anchored.roll(1) | self.anchored.roll(-1)  # with the tokens around an image
        kept[rows] = True
        return self._of_rows((int(kept.sum()),), kept.nonzero().flatten())

    def _of_rows(self, grid: tuple[int, ...], rows: torch.Tensor) -> "Sample":
        fields = {name: each[rows] for name, each in self.fields.items()}
        if has_labels(fields):
            fields["labels"] = fields["labels"].clamp(min=0)
        if len(grid) == 1 and "position_ids" in fields and self.fields["position_ids"].ndim == 1:
            # A jump would look like the start of another document.
            fields["position_ids"] = self.fields["position_ids"][torch.arange(len(rows)) % self.tokens]
        return Sample(grid, fields, self.whole, None if self.anchored is None else self.anchored[rows])


def has_labels(fields: Mapping[str, torch.Tensor]) -> bool:
    return "labels" in fields and not fields["labels"].is_floating_point()


def shrunk(grid: tuple[int, ...], tokens: int, first: int | None = None) -> tuple[int, ...]:
    """Shrink a grid to at most `tokens` tokens: along the axis `first` while that is possible, and otherwise evenly."""
    extents = [int(extent) for extent in grid]
    while (excess := math.prod(extents) / tokens) > 1:
        if first is not None and extents[first] > 1:
            extents[first] = max(1, int(extents[first] / excess))
        else:
            longest = extents.index(max(extents))
            extents[longest] = max(1, int(extents[longest] / min(excess, 2)))
    return tuple(extents)
