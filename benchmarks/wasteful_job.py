"""A real DDP job that wastes time in one way, and can apply any fix that a report names. `fixes.py` runs it."""

import argparse
import json
import math
import random
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ccld_dcp as dcp
from support.trainer.dcp_models import Tiny, samples, seeded, train

SLOW_RANK, SLOWER = 1, 1.5
TINY_TENSORS = 300
SAMPLES_A_RANK, IN_A_BUCKET = 2, 6
MEDIAN, SIGMA, LONGEST = 200, 0.9, 1500  # of the log-normal lengths
HEADS, LARGE_HEADS = 16, 56
TOKEN_S, LARGE_TOKEN_S, JITTER = 0.0003, 0.0012, 0.05  # if it is paced


class Model(nn.Module):
    """If `paced`, a sleep for each token stands for the computation of a model that is too large for this machine."""

    def __init__(self, paced, large):
        super().__init__()
        heads, layers = (2, 1) if paced else (LARGE_HEADS if large else HEADS, 4)
        self.inner = seeded(Tiny, heads=heads, key_heads=2, masks=[{"is_causal": True}] * layers)
        self.paced, self._token_s, self._chance = paced, LARGE_TOKEN_S if large else TOKEN_S, random.Random()

    def forward(self, input_ids, **inputs):
        if self.paced:
            time.sleep(input_ids.numel() * self._token_s * self._chance.uniform(1 - JITTER, 1 + JITTER))
        return self.inner(input_ids, **inputs)


def attend(*tensors, **mask):
    return torch.nn.functional.scaled_dot_product_attention(*tensors, **mask)


def plain_steps(model, dataset, each, slower):
    """Each rank takes its own samples, one pass each. Yields as `epoch` does."""
    rank, size, computed_s = dist.get_rank(), dist.get_world_size(), 0.0

    def on_first_gradient(_):
        nonlocal computed_s
        # As a slower processor would: the extra time is spent on the core, unless the job is paced.
        until = began + (time.perf_counter() - began) * slower
        while (left_s := until - time.perf_counter()) > 0:
            time.sleep(left_s) if model.module.paced else None
        computed_s += time.perf_counter() - began

    model.module.inner.embedding.weight.register_hook(on_first_gradient)  # the last that a backward pass comes to
    yield math.nan
    for first in range(0, len(dataset), each * size):
        computed_s = 0.0
        for place, sample in enumerate(dataset[first + rank :: size][:each], 1):
            model.require_backward_grad_sync, began = place == each, time.perf_counter()
            ids, labels = sample["input_ids"][None], sample["labels"][None]
            model(ids, labels=labels, position_ids=torch.arange(ids.numel())[None], attend=attend).backward()
        yield computed_s


def planned_steps(model, dataset, tokens, steps):
    """As many steps as the plain epoch has, so that the mean batch is the same."""
    tokens_per_step = tokens // steps
    run = dcp.prepare(model, max_tokens_per_rank=tokens_per_step * 2, cache_dir="profiles")
    # It is a limit, which whole samples seldom fill.
    while (more := len(run.steps(dataset, tokens_per_step=tokens_per_step)) / steps) > 1:
        tokens_per_step = math.ceil(tokens_per_step * math.sqrt(more))
    for number, step in enumerate(run.steps(dataset, tokens_per_step=tokens_per_step)):
        if not number:  # the profile is over, which is made once and kept
            yield math.nan
        train(model, step)
        yield math.nan


def drawn_lengths(options, each):
    """In the order in which the ranks take them."""
    chance, sigma, lengths = random.Random(options.seed), SIGMA * (options.waste == "uneven"), []
    for turn in range(options.steps * each):
        if not (options.buckets and turn % each):
            drawn = [chance.lognormvariate(math.log(MEDIAN), sigma) for _ in range(dist.get_world_size())]
        lengths += [min(max(round(length), 8), LONGEST) for length in drawn]
    return lengths


def epoch(options, fix, ranks=()):
    """Yields once when it is ready, and after each step the seconds that this rank computed."""
    each = IN_A_BUCKET if options.buckets else SAMPLES_A_RANK
    lengths = drawn_lengths(options, each)
    dataset, model = samples(lengths), nn.parallel.DistributedDataParallel(Model(options.paced, options.large))
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    statistics = [torch.zeros(16) for _ in range(TINY_TENSORS * (options.waste == "tiny"))]
    replaced = fix == "replace_straggler" and SLOW_RANK in ranks
    slower = SLOWER if (options.waste, dist.get_rank()) == ("straggler", SLOW_RANK) and not replaced else 1
    if fix == "balance_work":
        steps = planned_steps(model, dataset, sum(lengths), options.steps)
    else:
        steps = plain_steps(model, dataset, each, slower)
    yield next(steps)
    for computed_s in steps:
        if fix == "fuse_collectives" and statistics:
            dist.all_reduce(flat := torch.cat(statistics))
            torch._foreach_copy_(statistics, flat.split(16))
        else:
            for tensor in statistics:
                dist.all_reduce(tensor)
        optimizer.step()
        optimizer.zero_grad()
        yield computed_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("waste", choices=["straggler", "tiny", "uneven"])
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--paced", action="store_true")
    parser.add_argument("--large", action="store_true", help="a model whose steps take about four times as long")
    parser.add_argument("--buckets", action="store_true", help="in a step, a rank has more samples, of one length")
    parser.add_argument("--fix", type=json.loads, help="as a report gives it; a copy with it takes steps in turn")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    epochs = {"as_it_is": epoch(options, None)}
    if options.fix:
        epochs["fixed"] = epoch(options, options.fix["fix"], options.fix["ranks"])
    log = {name: [] for name in epochs}
    for steps in epochs.values():
        next(steps)
    dist.barrier()
    began = time.monotonic()
    while epochs:
        for name, steps in list(epochs.items()):
            if (computed_s := next(steps, None)) is None:
                del epochs[name]
            else:
                ended = time.monotonic()
                log[name].append((ended - began, computed_s))
                began = ended
    Path(f"steps-{dist.get_rank()}.json").write_text(json.dumps(log))
    dist.destroy_process_group()
    time.sleep(0.5)  # PyTorch aborts if Python shuts down before gloo's threads have freed their tensors


if __name__ == "__main__":
    main()
