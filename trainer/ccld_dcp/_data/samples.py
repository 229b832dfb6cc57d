"""Reads and validates the samples of the user's data set."""

import math
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .. import _randomness
from .._errors import TrainerError
from .._planning.costs import Grids
from .._world import World

IGNORED = -100  # a label that the loss ignores, as in PyTorch
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # field names from other trainers and templates


@dataclass(frozen=True)
class Sample:
    grid: tuple[int, ...]
    fields: dict[str, torch.Tensor]  # each with a row for every token

    def resized(self, grid: tuple[int, ...]) -> "Sample":
        """Return a synthetic sample of shape `grid` that repeats this sample's rows, with every label valid."""
        rows = torch.arange(math.prod(grid)) % math.prod(self.grid)
        fields = {name: field[rows] for name, field in self.fields.items()}
        if has_labels(fields):
            fields["labels"] = fields["labels"].clamp(min=0)
        return Sample(grid, fields)


def has_labels(fields: Mapping[str, torch.Tensor]) -> bool:
    return "labels" in fields and not fields["labels"].is_floating_point()


@dataclass(frozen=True)
class Source:
    """The user's data set, with the seed and epoch that determine any randomness in its samples."""

    dataset: Any
    causal_lm: bool
    seed: int
    epoch: int

    def __post_init__(self) -> None:
        indexed = isinstance(self.dataset, Sized) and hasattr(self.dataset, "__getitem__")
        if not indexed or isinstance(self.dataset, torch.utils.data.IterableDataset | Mapping):
            raise TrainerError(
                f"The data set needs len() and indexing by number, which a {type(self.dataset).__name__} lacks. "
                "Pass a list or a map-style Dataset, with no DataLoader or sampler around it."
            )
        if not len(self.dataset):
            raise TrainerError("The data set is empty.")

    def read(self, index: int) -> Sample:
        """Read one sample. First reseed the global generators, so that ranks that share it draw the same noise."""
        _randomness.reseed("sample", self.seed, self.epoch, index)
        item = self.dataset[index]
        try:
            if not isinstance(item, Mapping):
                raise TrainerError(f"is a {type(item).__name__}. Make it a dict of the model's inputs.")
            return _of_causal_lm(item) if self.causal_lm else _of_own_model(item)
        except TrainerError as error:
            raise TrainerError(f"Sample {index} {error}") from None

    def read_grids(self, world: World, lengths: Any) -> Grids:
        """Return every sample's grid. Without `lengths`, each rank reads a part. An error is raised on every rank."""
        count = len(self.dataset)
        found: Any = None
        try:
            if lengths is None:
                with _randomness.preserved():
                    found = [self.read(index).grid for index in range(world.rank, count, world.size)]
            else:
                grids = _given(lengths, count)
        except TrainerError as error:
            found = error
        counts, parts = zip(*world.gather((count, found)), strict=True)
        if len(set(counts)) > 1:
            raise TrainerError(
                f"The ranks' data sets have from {min(counts)} to {max(counts)} samples. "
                "Give every rank the whole data set: the plan divides it."
            )
        for part in parts:
            if isinstance(part, TrainerError):
                raise part
        if lengths is not None:
            return grids
        if len({len(grid) for part in parts for grid in part}) > 1:
            raise TrainerError("The samples' grids differ in their number of axes. Give an image the grid (1, tokens).")
        grids = np.empty((count, len(parts[0][0])), np.int64)
        for rank, part in enumerate(parts[:count]):
            grids[rank :: world.size] = part
        return grids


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


def _of_causal_lm(item: Mapping[str, Any]) -> Sample:
    """Validate a causal language model's sample, and shift its labels, which would go wrong after packing."""
    if "input_ids" not in item:
        raise TrainerError(f"has no input_ids, only {list(item)}. Tokenize the data set first.")
    ids = _tensor(item, "input_ids")
    labels = ids if item.get("labels") is None else _tensor(item, "labels")
    if not ids.numel():
        raise TrainerError("has no tokens. Leave it out of the data set.")
    if ids.ndim != 1 or labels.shape != ids.shape or ids.is_floating_point() or labels.is_floating_point():
        raise TrainerError(
            f"has input_ids of {ids.dtype} {list(ids.shape)} and labels of {labels.dtype} {list(labels.shape)}. "
            "Each must be one row of integers, equally long."
        )
    if item.get("attention_mask") is not None and not _tensor(item, "attention_mask").all():
        raise TrainerError("is padded, by its attention_mask. Tokenize without padding.")
    if item.get("labels") is None and (masks := [name for name in _LOSS_MASKS if name in item]):
        raise TrainerError(
            f"has a {masks[0]}, which the trainer does not read. Give it labels, with -100 where masked."
        )
    shifted = torch.nn.functional.pad(labels[1:].long(), (0, 1), value=IGNORED)
    return Sample((len(ids),), {"input_ids": ids.long(), "labels": shifted})


def _of_own_model(item: Mapping[str, Any]) -> Sample:
    fields = {name: _tensor(item, name) for name in item if name != "grid"}
    rows = {name: len(field) for name, field in fields.items() if field.ndim}
    if len(set(rows.values())) != 1:
        raise TrainerError(f"needs one row for each token in every field but single numbers. It has {rows}.")
    tokens = max(rows.values())
    if not tokens:
        raise TrainerError("has no tokens. Leave it out of the data set.")
    for name, field in () if has_labels(fields) else fields.items():
        if field.dtype in (torch.int32, torch.int64) and (field == IGNORED).any():
            raise TrainerError(
                f"has {IGNORED} in {name!r}. Call that field labels, so that only valid ones are counted."
            )
    grid = tuple(_tensor(item, "grid").long().flatten().tolist()) if "grid" in item else (tokens,)
    if math.prod(grid) != tokens or min(grid, default=0) < 1:
        raise TrainerError(f"has {tokens} tokens, which do not fill its grid {grid}.")
    return Sample(grid, {name: field if field.ndim else field.expand(tokens) for name, field in fields.items()})


def _tensor(item: Mapping[str, Any], name: str) -> torch.Tensor:
    value = item[name]
    try:
        # Copy arrays, because a memory-mapped one is read-only and torch would warn.
        return torch.as_tensor(np.array(value) if isinstance(value, np.ndarray) else value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TrainerError(f"has a field {name!r} that cannot be a tensor ({error}). Leave it out.") from None
