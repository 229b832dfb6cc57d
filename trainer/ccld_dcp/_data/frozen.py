"""A sample as plain bytes, which are cheap to hash and to send from a worker, and safe if a stream reuses a tensor."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .samples import Sample

_Tensor = tuple[torch.dtype, tuple[int, ...], bytes]


class FrozenSample(NamedTuple):
    grid: tuple[int, ...]
    fields: dict[str, _Tensor]
    whole: dict[str, _Tensor]
    anchored: _Tensor | None

    @classmethod
    def of(cls, sample: Sample) -> "FrozenSample":
        fields, whole = ({name: _freeze(part[name]) for name in part} for part in (sample.fields, sample.whole))
        return cls(sample.grid, fields, whole, None if sample.anchored is None else _freeze(sample.anchored))

    def thawed(self) -> Sample:
        fields, whole = ({name: _thaw(*part[name]) for name in part} for part in (self.fields, self.whole))
        return Sample(self.grid, fields, whole, None if self.anchored is None else _thaw(*self.anchored))

    @property
    def nbytes(self) -> int:
        return sum(len(data) for *_, data in (*self.fields.values(), *self.whole.values()))

    def digest(self, before: str) -> str:
        """Return the digest of all samples up to this one, from that of the samples before it."""
        hashed = hashlib.blake2b(repr((before, self.grid)).encode(), digest_size=8)
        for name, (_, shape, data) in sorted((self.fields | self.whole).items()):
            hashed.update(repr((name, shape)).encode())
            hashed.update(data)
        return hashed.hexdigest()


def _freeze(tensor: torch.Tensor) -> _Tensor:
    dense = tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor.dtype, tuple(tensor.shape), _memory(dense).tobytes()


def _thaw(dtype: torch.dtype, shape: tuple[int, ...], data: bytes) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    _memory(tensor)[:] = np.frombuffer(data, np.uint8)
    return tensor


def _memory(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """Return a view of a dense tensor's bytes. numpy has no bfloat16."""
    return tensor.view(-1).view(torch.uint8).numpy()
