"""A real DCP job with very uneven lengths. Ranks outnumber cores, so it sleeps for as long as its tokens take."""

import argparse
import random
import time

import torch
import torch.distributed as dist
from torch import nn

import ccld_dcp as dcp
from support.trainer import dcp_models

TOKEN_S, JITTER = 0.001, 0.1
TOKENS_A_RANK = 256  # in a step
LONGEST = 0.9  # of a step's tokens


class Paced(nn.Module):
    """Its own sleep stands for the whole model's forward and backward pass."""

    def __init__(self):
        super().__init__()
        self.model, self.slower = dcp_models.seeded(heads=4, key_heads=4, masks=[{"is_causal": True}]), 1.0
        self._chance = random.Random()

    def forward(self, input_ids, **inputs):
        time.sleep(input_ids.numel() * TOKEN_S * self.slower * self._chance.uniform(1 - JITTER, 1 + JITTER))
        return self.model(input_ids, **inputs)


def lengths(tokens, longest, seed):
    chance, drawn = random.Random(seed), []
    while tokens > 0:
        drawn.append(min(int(8 * chance.paretovariate(0.7)), longest))
        tokens -= drawn[-1]
    return drawn


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="about so many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--wrapper", default="ddp")
    parser.add_argument("--max-parallel-size", type=int, default=32, help="with 1, a long sample leaves ranks idle")
    parser.add_argument("--slow", type=int, help="the rank whose passes take 20%% longer")
    parser.add_argument("--at", type=int, help="from this step; or else also while it is profiled")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    paced, rank, tokens = Paced(), dist.get_rank(), TOKENS_A_RANK * dist.get_world_size()
    model = dcp_models.wrapped(paced, options.wrapper, paced.model.blocks)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    dataset = dcp_models.samples(lengths(tokens * options.steps, int(LONGEST * tokens), options.seed))
    slower = 1.2 if rank == options.slow else 1.0
    paced.slower = slower if options.at is None else 1.0
    run = dcp.prepare(model, max_parallel_size=options.max_parallel_size, cache_dir="profiles")
    for step in run.steps(dataset, tokens_per_step=tokens, seed=options.seed):
        if step.number == (options.at or 0):
            paced.slower = slower
            if rank == 0:
                print(f"step {step.number} begins at {time.time()}", flush=True)
        dcp_models.train(model, step)
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        print(f"finished {step.number + 1} steps", flush=True)
    dist.destroy_process_group()
    time.sleep(0.5)  # PyTorch aborts if Python shuts down before gloo's threads have freed their tensors


if __name__ == "__main__":
    main()
