"""A few real samples that stand for a data set: in the model's check, in its profile, and in filler passes."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .._errors import TrainerError
from .samples import Sample, shrunk
from .shards import Shard, rows_held, shard_of

_CANDIDATES = 16  # how many samples from all over the data set to choose from, besides the longest and one of each kind
# The lengths that the checked samples are cropped to. They are short, so that one wrong label shows in the loss, and
# prime, so that no other dimension is mistaken for the tokens'.
_CHECKED_TOKENS = (29, 19, 11)
# The length of a filler pass. One token would be enough, but a model may squeeze away a dimension of size 1.
_FILLER_TOKENS = 2
_MODALITIES = "mm_token_type_ids"  # 0 for text; a processor returns it, and a tokenizer does not


def spread_over(count: int) -> list[int]:
    """Return the places of a few of `count` samples, evenly spaced."""
    return list(np.linspace(0, count - 1, min(count, _CANDIDATES)).astype(int).tolist())


@dataclass(frozen=True)
class Examples:
    template: Sample  # synthetic samples repeat it
    checked: tuple[Sample, ...]  # different and short, with one of each kind
    # Whether every pass must run all of the model's encoders: DDP and FSDP wait for each weight on each rank, and
    # under a frozen text decoder, a pass with no image would have no gradient.
    ballasted: bool = False

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> "Examples":
        """Choose among `samples`, which must be the same on every rank, and include one of each `Sample.kind`."""
        longest_first = sorted(samples, key=lambda sample: -sample.tokens)
        # Images cannot be cropped, so take the smallest.
        ordered = sorted(longest_first, key=lambda each: 0 if each.anchored is None else int(each.anchored.sum()))
        chosen = list({sample.kind: sample for sample in reversed(ordered)}.values())
        others = [sample for sample in ordered if not any(sample is each for each in chosen)]
        while others and len(chosen) < len(_CHECKED_TOKENS):
            # Prefer images, and among them another shape, which a batch pads.
            taken = list(map(_shapes, chosen))
            others.sort(key=lambda sample: (sample.anchored is None, _shapes(sample) in taken))
            chosen.append(others.pop(0))
        chosen *= 1 + (len(chosen) == 1)  # packing needs two
        lengths = _CHECKED_TOKENS * len(chosen)
        checked = tuple(sample.cropped(tokens) for sample, tokens in zip(chosen, lengths, strict=False))
        # Images take more memory than text, so the profile is of little else.
        pictured = [sample.cropped(_FILLER_TOKENS) for sample in chosen if sample.anchored is not None]
        return cls(pictured[0] if pictured else longest_first[0], checked)

    def shard(
        self,
        grids: Sequence[tuple[int, ...]],
        samples: Mapping[int, Sample],
        size: int = 1,
        member: int = 0,
        recomputed: int = 0,
        sample_ids: Sequence[int] = (),
    ) -> Shard:
        """Build one rank's part of a pass. `samples` are those that it holds rows of, by their index in `grids`."""
        held = rows_held(grids, size, member)
        known = {name for sample in self.checked for name in sample.names}
        for place in held if sample_ids else ():
            if unchecked := [name for name in samples[place].names if name not in known]:
                raise TrainerError(
                    f"Sample {sample_ids[place]} has {unchecked}, unlike the samples that the model was checked on. "
                    "Put such a sample first in the data set."
                )
        if _MODALITIES in known:
            samples = {place: _with_modalities(samples[place]) for place in held}
        present, ballast = {name for place in held for name in samples[place].whole}, []
        for sample in self.checked if self.ballasted else ():
            if sample.anchored is not None and not present >= set(sample.whole):
                present |= set(sample.whole)
                ballast.append(sample)
        shard = shard_of(grids, samples, size, member, recomputed, ballast)
        ids, kinds = tuple(sample_ids[place] for place in held if sample_ids), {samples[place].kind for place in held}
        return dataclasses.replace(shard, sample_ids=ids, kinds=frozenset(kinds))

    def synthetic(self, grids: Sequence[tuple[int, ...]], size: int = 1, member: int = 0, recomputed: int = 0) -> Shard:
        """Build one rank's part of a pass over synthetic samples of the shapes `grids`."""
        samples = {place: self.template.resized(grids[place]) for place in rows_held(grids, size, member)}
        return self.shard(grids, samples, size, member, recomputed)

    def filler(self, max_tokens: int) -> Shard:
        grid = shrunk(self.template.grid, max(1, min(_FILLER_TOKENS, max_tokens)))
        return dataclasses.replace(self.synthetic([grid]), labels=0, filler=True)


def _with_modalities(sample: Sample) -> Sample:
    if sample.anchored is not None or _MODALITIES in sample.fields:
        return sample
    return dataclasses.replace(
        sample, fields=sample.fields | {_MODALITIES: torch.zeros(sample.tokens, dtype=torch.long)}
    )


def _shapes(sample: Sample) -> list[tuple[int, ...]]:
    return [field.shape[1:] for field in sample.whole.values()]
