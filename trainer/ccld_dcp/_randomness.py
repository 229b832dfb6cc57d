"""Seeds the random generators from the position in the data, and restores the user's random state afterwards."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch

SUMMED_DIGEST_BITS = 40  # of a digest that ranks compare by its sum, which must fit in 64 bits


def digest(*parts: object) -> int:
    """Return a 64-bit hash of the arguments' repr, which is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")


@contextlib.contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Restore the random generators of torch, numpy and Python when the `with` block ends."""
    states = [(generator, generator.get_state()) for generator in generators(device)]
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def reseed(*place: object, device: torch.device | None = None) -> None:
    seed = digest(*place)
    for generator in generators(device):
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFF_FFFF])


def generators(device: torch.device | None) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device and device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]
