"""Streams for the trainer's tests, and what the ranks do with them."""

import itertools

import torch
import torch.distributed as dist

import ccld_dcp as dcp
from support.trainer.dcp_models import samples, seeded, train, wrapped
from support.trainer.dcp_ranks import compare

MASKS = [{"is_causal": True}]
# The long sample comes after the samples that are profiled first.
DATASET = samples([3, 5, 2, 4, 6] * 56 + [60] + [4, 3] * 10)
TOKENS_PER_STEP = 100


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def __getitem__(self, place):  # for the reference alone
        return self.items[place]


def on_ranks():
    """An epoch's errors under each wrapper, a state from its middle, and what is said of streams that differ."""
    found, rank = {"said": []}, dist.get_rank()
    for how in ("ddp", "fsdp"):
        model = wrapped(seeded(masks=MASKS), how)
        run = dcp.prepare(model, max_tokens_per_rank=32)
        found[how] = compare(run, model, seeded(masks=MASKS), Streamed(DATASET), TOKENS_PER_STEP)
    model = seeded(masks=MASKS)
    run = dcp.prepare(model, max_tokens_per_rank=32)
    for step in itertools.islice(run.steps(Streamed(DATASET), tokens_per_step=TOKENS_PER_STEP), 3):
        train(model, step)
    found["state"] = run.state_dict()
    changed = [*DATASET[:-1], DATASET[-1] | {"input_ids": (DATASET[-1]["input_ids"] + rank) % 9}]
    for items in (DATASET[rank::2], changed, DATASET[: 275 + rank], DATASET * rank):
        try:
            list(run.steps(Streamed(items), tokens_per_step=TOKENS_PER_STEP))
        except dcp.TrainerError as error:
            found["said"].append(str(error))
    return found
