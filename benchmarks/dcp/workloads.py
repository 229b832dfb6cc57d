"""Three distributions of lengths, each with a model's costs on an assumed accelerator. No figure here is measured."""

from dataclasses import dataclass

import numpy as np

from ccld_dcp._planning.costs import Costs, Exchange, Grids, Mask, Rates

FLOPS_PER_SECOND = 400e12
ALL_TO_ALL_BYTES_PER_SECOND = 150e9
PASS_SECONDS = 0.010
STORED_LAYER_RATIO = 8  # the memory of a layer that keeps its activations, over that of one that is recomputed
NODE_RANKS = 8  # the largest parallel size unless told otherwise: links between nodes are slower than the rate above


@dataclass(frozen=True)
class Workload:
    """A histogram of grids, and the Transformer that is trained on them."""

    grids: list[tuple[int, ...]]
    counts: list[int]
    width: int
    heads: int
    layers: dict[Mask, int]
    tokens_per_rank: int  # with every layer recomputed
    exchanged_tensors: int  # in a layer's forward pass

    def data(self, tokens: int) -> Grids:
        """A data set of about so many tokens in the histogram's proportions, unshuffled."""
        grids, counts = np.array(self.grids), np.array(self.counts)
        scale = tokens / (grids.prod(axis=1) * counts).sum()
        return np.repeat(grids, np.rint(counts * scale).astype(int), axis=0)

    def costs(self, largest_size: int = NODE_RANKS) -> Costs:
        """A layer has 12 width^2 weights, the backward pass takes twice the forward, and activations take 2 bytes."""
        layers = sum(self.layers.values())
        token = 24 * self.width**2 * layers / FLOPS_PER_SECOND
        pairs = tuple(4 * self.width * count / FLOPS_PER_SECOND for count in self.layers.values())
        # Forward and backward. A rank keeps its own share of each tensor.
        exchanged = self.exchanged_tensors * 2 * 2 * self.width * layers / ALL_TO_ALL_BYTES_PER_SECOND
        capacity = tuple(
            self.tokens_per_rank * layers // (recomputed + STORED_LAYER_RATIO * (layers - recomputed))
            for recomputed in range(layers + 1)
        )
        sizes = [1 << power for power in range(largest_size.bit_length())]
        return Costs(
            layers=layers,
            heads=self.heads,
            masks=tuple(self.layers),
            plain=Rates(PASS_SECONDS, 3 * token, tuple(3 * each for each in pairs)),
            recomputing=Rates(0.0, token, pairs),
            exchanges={size: Exchange(0.0, exchanged * (size - 1) / size) for size in sizes},
            capacity=dict.fromkeys(sizes, capacity),
        )


def _video() -> Workload:
    """The synthetic mix that NUS-HPC-AI-Lab/VideoSys ships at 4cce477 (Apache-2.0), in latent frames and patches."""
    patches = (144, 405, 920, 1590, 3600)
    images = [39_003, 24_562, 16_454, 11_556, 8_425]
    clips = sorted(((frames, each) for frames in (15, 30, 60, 120) for each in patches), key=np.prod)
    by_rising_size = [593, 373, 250, 176, 128, 96, 74, 58, 47, 38, 31, 26, 22, 19, 16, 14, 12, 11, 9, 8]
    layers = {Mask(axis=1): 28, Mask(axis=0): 28}
    # VideoSys exchanges one tensor a block. With our runtime's four, a fixed size would look worse than it need be.
    grids = [(1, each) for each in patches] + clips
    return Workload(grids, images + by_rising_size, 1152, 16, layers, tokens_per_rank=131_072, exchanged_tensors=1)


def _text(counts_by_upper_edge: dict[int, int]) -> Workload:
    edges = list(counts_by_upper_edge)
    midpoints = [((low + high) // 2,) for low, high in zip([0, *edges], edges, strict=False)]
    counts, layers = list(counts_by_upper_edge.values()), {Mask(causal=True): 24}
    return Workload(midpoints, counts, 4096, 32, layers, tokens_per_rank=32_768, exchanged_tensors=4)


# From SandAI-org/MagiAttention at 83de13c: exps/dist_attn/benchmark/datasets/default/doc_length_distribution.csv
_DOCUMENTS = {
    **{10: 30_254, 50: 391_188, 100: 699_596, 200: 1_377_757, 500: 3_794_735, 1024: 3_316_785, 2048: 2_106_566},
    **{4096: 988_525, 8192: 410_002, 16_384: 173_574, 32_768: 115_007, 65_536: 18_428, 131_072: 22_513},
    196_608: 18_284,
}
# Input plus output tokens in kvcache-ai/Mooncake (Apache-2.0): FAST25-release/traces/conversation_trace.jsonl
_CONVERSATIONS = {1024: 363, 2048: 2060, 4096: 1450, 8192: 2588, 16_384: 2744, 32_768: 1980, 65_536: 589, 131_072: 257}

WORKLOADS = {"video": _video(), "documents": _text(_DOCUMENTS), "conversations": _text(_CONVERSATIONS)}
