"""Cost models and random steps for the planner."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from ccld_dcp._planning.costs import Costs, Exchange, Mask, Rates

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def sizes_of(world_size):
    return sorted({world_size, *(1 << power for power in range(world_size.bit_length()))})


def model(world_size, capacity=(100, 150, 300), *, pass_seconds=1.0, exchange_seconds=0.1, pair_seconds=0.0):
    """A token takes a second, and a third more when every layer is recomputed."""
    sizes = sizes_of(world_size)
    return Costs(
        layers=len(capacity) - 1,
        heads=8,
        masks=(Mask(causal=True),),
        plain=Rates(pass_seconds, 1.0, (pair_seconds,)),
        recomputing=Rates(0.0, 1 / 3, (pair_seconds / 3,)),
        exchanges={size: Exchange(0.0, exchange_seconds * (size > 1)) for size in sizes},
        capacity=dict.fromkeys(sizes, capacity),
    )


@st.composite
def steps(draw):
    """Sample ids, grids, costs and a world size. Any cost may be nothing, and any size may be roomier than the next."""
    world_size = draw(st.sampled_from([1, 2, 3, 4, 6, 8, 24]))
    sizes = sizes_of(world_size)[: draw(st.sampled_from([2, 3, 6, 6]))]
    layers = draw(st.integers(0, 4))
    seconds = st.sampled_from([1e-4, 1e-3, 0.03, 0.0])
    masks = (Mask(causal=True, window=draw(st.sampled_from([None, 7]))), Mask(axis=0))
    plain, again = (
        Rates(draw(seconds), draw(seconds), (draw(seconds) / 50, draw(seconds) / 9), draw(seconds)) for _ in range(2)
    )
    capacity = {}
    for size in sizes:
        fewer = draw(st.lists(st.sampled_from([0, 3, 16, 40]), min_size=layers, max_size=layers))
        capacity[size] = (*sorted(fewer), draw(st.sampled_from([40, 41, 200])))
    exchanges = {size: Exchange(draw(seconds) * (size > 1), draw(seconds) * (size > 1)) for size in sizes}
    heads, sample_tokens = draw(st.sampled_from([1, 6, 32])), draw(st.sampled_from([0, 0, 1, 7, 500]))
    costs = Costs(layers, heads, masks, plain, again, exchanges, capacity, sample_tokens)
    most = max(size * capacity[size][-1] for size in sizes)
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    count = draw(st.sampled_from([1, 2, 5, 20, 90]))
    frames = random.integers(1, 4, count)
    grids = np.stack([frames, np.maximum(1, most ** random.random(count) // frames).astype(np.int64)], axis=1)
    return random.permutation(1000)[:count].tolist(), grids, costs, world_size
