"""Turns an item of the user's data set into a `Sample`. Each key that changes the result is carried or refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from .._errors import TrainerError
from .samples import IGNORED, Sample, has_labels

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # field names from other trainers and templates
_READ_APART = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids", *_LOSS_MASKS)
_DOCUMENT_BOUNDS = {"seq_lengths": 1, "cu_seq_lens_q": 2}  # of rows that are packed already: the size for one document
_PACKED = "is packed from several documents, by its {}. Make each a sample: the trainer packs them."


@dataclass(frozen=True)
class Layout:
    """What a model takes. Its errors continue the words "Sample 7"."""

    per_sample: frozenset[str] = frozenset()  # the fields that the user declared to be of the sample as a whole
    transformers: bool = False  # a transformers model attends over the tokens
    causal_lm: bool = False
    arguments: frozenset[str] = frozenset()  # the keywords that a causal language model names
    placeholders: tuple[int, ...] = ()  # the token ids that it replaces with images, videos or sounds
    image_shape: tuple[int, ...] = ()  # of one image, if that is fixed

    def read(self, item: Any) -> Sample:
        if not isinstance(item, Mapping):
            raise TrainerError(f"is a {type(item).__name__}. Make it a dict of the model's inputs.")
        if missing := self.per_sample - set(item):
            raise TrainerError(f"has no {min(missing)!r}, which per_sample names. It has {list(item)}.")
        whole = {name: _tensor(item, name)[None] for name in sorted(self.per_sample)}
        item = {name: item[name] for name in item if name not in whole}
        if self.transformers and item.get("attention_mask") is not None:
            mask = _tensor(item, "attention_mask")
            if not mask.all():
                raise TrainerError("is padded, by its attention_mask. Tokenize without padding.")
            if (mask != 1).any():
                raise TrainerError(_PACKED.format("attention_mask"))
        if not self.causal_lm:
            return Sample(*_of_own_model(item), whole)
        return self._of_causal_lm({name: value for name, value in item.items() if value is not None}, whole)

    def _of_causal_lm(self, item: Mapping[str, Any], whole: dict[str, torch.Tensor]) -> Sample:
        fields = _text(item)
        ids, media = fields["input_ids"], {}
        if "position_ids" in item:
            fields |= self._positions(_tensor(item, "position_ids"), len(ids))
        for name, of_one_document in _DOCUMENT_BOUNDS.items():
            if name in item and _tensor(item, name).numel() > of_one_document:
                raise TrainerError(_PACKED.format(name))
        for name in sorted(self.arguments.intersection(item).difference(_READ_APART, _DOCUMENT_BOUNDS)):
            value = _tensor(item, name)
            if value.shape == ids.shape or (value.shape[:1] == ids.shape and not self.placeholders):
                fields[name] = value
            elif not self.placeholders or not value.ndim:
                raise TrainerError(
                    f"has {name!r}, which the model reads, but without a row for each token. "
                    "Leave it out, or name it in prepare's per_sample."
                )
            elif value.numel():
                # A processor gives a row for each image. A single image may come without that axis.
                single = value.shape == self.image_shape or (value.ndim == 1 and name.endswith(("_thw", "image_sizes")))
                media[name] = value[None] if single else value
        anchored = torch.isin(ids, torch.tensor(self.placeholders, dtype=ids.dtype))
        if bool(anchored.any()) != bool(media):
            raise TrainerError(
                f"has {list(media)}, and none of the tokens {list(self.placeholders)} that stand for them."
                if media
                else f"has image tokens, but no pixel_values, only {list(item)}. Give it what the processor returns."
            )
        if not media:
            return Sample((len(ids),), fields, whole)
        return Sample((len(ids),), fields, whole | media, anchored)

    def _positions(self, positions: torch.Tensor, tokens: int) -> dict[str, torch.Tensor]:
        if positions.shape == (tokens,) and torch.equal(positions.long(), torch.arange(tokens)):
            return {}
        if positions.shape != (tokens,) or self.placeholders:
            raise TrainerError("has position_ids that the trainer cannot carry. Leave them out: the model makes them.")
        if (positions.diff() != 1).any():
            raise TrainerError(_PACKED.format("position_ids"))
        return {"position_ids": positions.long()}


def _text(item: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return the tokens, and the labels masked and shifted. Shifting would go wrong after packing."""
    if "input_ids" not in item:
        raise TrainerError(f"has no input_ids, only {list(item)}. Tokenize the data set first.")
    ids = _tensor(item, "input_ids")
    if not ids.numel():
        raise TrainerError("has no tokens. Leave it out of the data set.")
    rows = {name: _tensor(item, name) for name in ("labels", "shift_labels", *_LOSS_MASKS) if name in item}
    for name, row in {"labels": ids, **rows}.items():
        fractional = row.is_floating_point() and (name not in _LOSS_MASKS or bool((row != row.bool()).any()))
        if ids.ndim != 1 or row.shape != ids.shape or ids.is_floating_point() or fractional:
            raise TrainerError(
                f"has input_ids of {ids.dtype} {list(ids.shape)} and {name} of {row.dtype} {list(row.shape)}. "
                "Each must be one row of integers, equally long."
            )
    labels = rows.get("shift_labels", pad(rows.get("labels", ids)[1:].long(), (0, 1), value=IGNORED)).long()
    for name in rows.keys() & _LOSS_MASKS:
        labels = labels.masked_fill(pad(rows[name][1:] == 0, (0, 1)), IGNORED)
    return {"input_ids": ids.long(), "labels": labels}


def _of_own_model(item: Mapping[str, Any]) -> tuple[tuple[int, ...], dict[str, torch.Tensor]]:
    fields = {name: _tensor(item, name) for name in item if name != "grid"}
    rows = {name: len(field) for name, field in fields.items() if field.ndim}
    if len(set(rows.values())) != 1:
        raise TrainerError(
            f"needs one row for each token in every field but single numbers. It has {rows}. "
            "Name the fields of a sample as a whole, such as its caption, in prepare's per_sample."
        )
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
    return grid, {name: field if field.ndim else field.expand(tokens) for name, field in fields.items()}


def _tensor(item: Mapping[str, Any], name: str) -> torch.Tensor:
    value = item[name]
    try:
        # Copy arrays, because a memory-mapped one is read-only and torch would warn.
        return torch.as_tensor(np.array(value) if isinstance(value, np.ndarray) else value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TrainerError(f"has a field {name!r} that cannot be a tensor ({error}). Leave it out.") from None
