"""Tiny models and data for the trainer's tests, and the plain way to train them."""

import itertools
import math
import random

import torch
import torch.nn.functional as F
from torch import nn

import ccld_dcp as dcp

VOCABULARY, HEAD_WIDTH = 50, 8
CAUSAL = {"is_causal": True}
LENGTHS = [20, 3, 9, 14, 1, 7, 12, 5]


def dense_attention(query, key, value, *, is_causal=False, window=None, axis=None, grid=None, enable_gqa=False):
    """One whole sample, under a mask that is written out. It shares no code with the trainer."""
    tokens = query.shape[2]
    place, allowed = torch.arange(tokens), torch.ones(tokens, tokens, dtype=torch.bool)
    if axis is not None:
        coordinates = list(torch.unravel_index(place, grid))
        place = coordinates.pop(axis)
        for other in coordinates:
            allowed &= other[:, None] == other
    behind = place[:, None] - place
    allowed &= (behind >= 0) | (not is_causal)
    allowed &= behind.abs() < (window or tokens)
    if enable_gqa:  # by hand, or a GPU would keep every pair's weight
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    return F.scaled_dot_product_attention(query, key, value, allowed)


class Block(nn.Module):
    def __init__(self, heads, key_heads, mask):
        super().__init__()
        width = heads * HEAD_WIDTH
        self.heads, self.mask = [heads, key_heads, key_heads], mask
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, width)
        self.qkv = nn.Linear(width, sum(self.heads) * HEAD_WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, states, attend):
        qkv = self.qkv(self.norm(states)).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2).split(self.heads, dim=1)
        states = states + self.out(attend(*qkv, enable_gqa=True, **self.mask).transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class Tiny(nn.Module):
    """A block for each mask. It returns the loss, summed."""

    def __init__(self, heads=3, key_heads=1, masks=({"is_causal": True}, {"is_causal": True, "window": 7}, {})):
        super().__init__()
        width = heads * HEAD_WIDTH
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks = nn.ModuleList(Block(heads, key_heads, mask) for mask in masks)

    def forward(self, input_ids, labels, position_ids, attend=dcp.attention):
        states = self.embedding(input_ids)
        periods = torch.arange(1, 1 + states.shape[-1], device=states.device)
        angles = position_ids.reshape(*input_ids.shape, -1, 1) / periods
        states = states + angles.sin().sum(-2)
        for block in self.blocks:
            states = block(states, attend)
        return F.cross_entropy(self.head(states)[0], labels[0], reduction="sum")


def seeded(make=Tiny, **options):
    torch.manual_seed(0)
    return make(**options)


def small(make=Tiny):
    return seeded(make, masks=[CAUSAL, CAUSAL])


def samples(lengths, masked=0.3):
    """A length may be a grid."""
    generator, made = torch.Generator().manual_seed(1), []
    for length in lengths:
        grid = length if isinstance(length, tuple) else (length,)
        ids = torch.randint(VOCABULARY, (math.prod(grid),), generator=generator)
        labels = ((ids + 1) % VOCABULARY).masked_fill(torch.rand(len(ids), generator=generator) < masked, -100)
        made.append({"input_ids": ids, "labels": labels} | ({"grid": grid} if len(grid) > 1 else {}))
    return made


def long_tailed(count, longest, seed=0):
    draws = random.Random(seed)
    return [longest] + [min(longest, int(3 * draws.paretovariate(1.0))) for _ in range(count - 1)]


def plain_backward(model, dataset, sample_ids):
    """One process, a sample at a time. Returns the mean loss."""
    chosen = [dataset[index] for index in sample_ids]
    labels, total = max(1, sum(int((sample["labels"] != -100).sum()) for sample in chosen)), 0.0
    for sample in chosen:
        grid = sample.get("grid", sample["input_ids"].shape)
        positions = torch.stack(torch.unravel_index(torch.arange(math.prod(grid)), grid), -1)

        def attend(*tensors, grid=grid, **mask):
            return dense_attention(*tensors, grid=grid, **mask)

        loss = model(sample["input_ids"][None], sample["labels"][None], positions[None], attend) / labels
        loss.backward()
        total += loss.item()
    return total


def wrapped(model, how, blocks=None):
    """`how` is plain, ddp, fsdp or fsdp_gathered."""
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if how.startswith("fsdp"):
        from torch.distributed.fsdp import fully_shard

        for module in (*(blocks or model.blocks), model):
            fully_shard(module, **({"reshard_after_forward": False} if how == "fsdp_gathered" else {}))
    return model


def train(model, step):
    for batch in step:
        output = model(**batch.inputs)
        batch.backward(getattr(output, "loss", output))


def gradient_error(model, reference):
    """The largest over the parameters, each relative to its own gradient."""
    errors = []
    for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
        if not expected.requires_grad:
            continue
        gradient = parameter.grad.full_tensor() if hasattr(parameter.grad, "full_tensor") else parameter.grad
        errors.append(float((gradient - expected.grad).norm() / expected.grad.norm().clamp(min=1e-12)))
    return max(errors)


def peak_bytes(work):
    """By the CPU's allocator itself, which the trainer does not ask."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
