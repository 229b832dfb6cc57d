"""Applies a data collator to one item at a time, and undoes its padding and packing."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._data.samples import IGNORED
from .._errors import TrainerError

Collator = Callable[[list[Any]], Any]
# These repeat the bounds that `position_ids` gives, for the attention kernels.
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def samples_of(item: Any, collator: Collator) -> list[dict[str, Any]]:
    """Return the samples that the collator makes of one item of a data set: one, unless the item is packed."""
    batch = _collated([item], collator)
    shape, spans = batch["input_ids"].shape, _spans(batch)
    if "position_ids" in batch:
        batch = {name: value for name, value in batch.items() if name not in _BOUNDS}
    by_token = {name: value for name, value in batch.items() if torch.is_tensor(value) and value.shape[:2] == shape}
    others = {name: value for name, value in batch.items() if name not in by_token}
    if len(spans) > 1 and (shared := [name for name, value in others.items() if torch.is_tensor(value)]):
        raise TrainerError(f"An item holds several samples, and {shared} for all of them. Make each sample an item.")
    return [others | {name: value[span] for name, value in by_token.items()} for span in spans]


def check_apart(items: Sequence[Any], collator: Collator) -> None:
    """Refuse a collator that joins or shortens items when it gets several, since it will get one at a time."""

    def lengths(batch: Mapping[str, Any]) -> list[int]:
        return [columns.stop - columns.start for _, columns in _spans(batch)]

    alone = sorted(length for item in items for length in lengths(_collated([item], collator)))
    try:
        batch = _collated(items, collator)
    except (ValueError, RuntimeError):  # it cannot pad, like the default one, and need not
        return
    together = sorted(lengths(batch))
    if len(alone) != len(together) or any(short < long for short, long in zip(together, alone, strict=True)):
        raise TrainerError(
            f"The data_collator makes samples of {together} tokens from a batch, and of {alone} from its items one "
            "by one. The trainer has no fixed batches. Join or cut the samples in the data set."
        )


def _collated(items: Sequence[Any], collator: Collator) -> dict[str, Any]:
    # Some collators change their items.
    batch = collator([dict(item) if isinstance(item, dict) else item for item in items])
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        raise TrainerError(
            "The data_collator must return a dict whose input_ids are a tensor of (samples, tokens). "
            "Tokenize the data set, or pass a collator that does."
        )
    return {name: value for name, value in batch.items() if value is not None}


def _spans(batch: Mapping[str, Any]) -> list[tuple[int, slice]]:
    """Return the row and the columns of each sample in a batch."""
    ids, mask, positions = batch["input_ids"], batch.get("attention_mask"), batch.get("position_ids")
    labels = batch.get("labels", ids)
    for name, value in {"labels": labels, "attention_mask": mask}.items():
        if value is not None and getattr(value, "shape", None) != ids.shape:
            raise TrainerError(f"The data_collator's {name} must be a tensor of the same shape as its input_ids.")
    spans = []
    for row in range(len(ids)):
        if mask is not None:
            spans.append((row, _unpadded(mask[row], labels[row] if "labels" in batch else None)))
        elif positions is not None and positions.shape == ids.shape and (positions[row].diff() != 1).any():
            # As in transformers, a jump starts another sample. TRL makes the padding one, with no labels.
            starts = ((positions[row].diff() != 1).nonzero().flatten() + 1).tolist()
            parts = itertools.starmap(slice, itertools.pairwise([0, *starts, ids.shape[1]]))
            spans += [(row, part) for part in parts if (labels[row, part] != IGNORED).any()]
        else:
            spans.append((row, slice(0, ids.shape[1])))
    return spans


def _unpadded(mask: torch.Tensor, labels: torch.Tensor | None) -> slice:
    kept = mask.nonzero().flatten()
    columns = slice(int(kept[0]), int(kept[-1]) + 1) if len(kept) else slice(0, 0)
    if len(kept) != columns.stop - columns.start:
        raise TrainerError("A sample's attention_mask hides tokens in its middle. Take them out of the sample.")
    if labels is not None and (labels[mask == 0] != IGNORED).any():
        raise TrainerError(
            f"A sample has labels on its padding, which the trainer leaves out. Set them to {IGNORED}, "
            "or tokenize without padding."
        )
    return columns
