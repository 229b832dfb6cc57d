"""Reinforcement learning: the last rank generates rollouts, some for longer than the stall limit, and the others learn.

Faults: the environment never answers, or is silent for longer than the stall limit in every round.
"""

import itertools
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from support.frameworks import script

ACTOR = script.RANKS - 1
STEPS_IN_ROUND = 10
# The length of each round's rollout, in steps' time.
ROLLOUTS = 15, 70, 25, 80
TOKENS_IN_STEP = 5
SLOW_ENVIRONMENT_S = 8


class Policy(torch.nn.Module):
    """Its sleeps are in several functions, as a real model's time is. One sleep in a loop would be a poll."""

    def __init__(self):
        super().__init__()
        self.layers = script.network()

    def forward(self, state, steps=1.0):
        return self.feed_forward(self.attend(state, steps / 2), steps / 2)

    def attend(self, state, steps):
        script.compute(steps)
        return (state @ state.T).softmax(-1) @ state

    def feed_forward(self, state, steps):
        script.compute(steps)
        return self.layers(state)


def sample(logits):
    script.compute(0.2 / TOKENS_IN_STEP)
    return logits.tanh()


def reset_environment(step):
    if script.strikes("blocks", rank, step):
        script.NEVER.wait()
    if script.has_struck("slow_environment", rank, step):
        time.sleep(SLOW_ENVIRONMENT_S)
    return script.batch(rank, step)


@torch.no_grad()
def generate(state, tokens):
    for _ in range(tokens):
        state = sample(policy(state, 0.8 / TOKENS_IN_STEP))
    return state


dist.init_process_group("gloo")
rank, learners = dist.get_rank(), dist.new_group(list(range(ACTOR)))
policy = Policy()
if rank != ACTOR:
    model = DistributedDataParallel(policy, process_group=learners)
    optimizer = torch.optim.AdamW(model.parameters())
lengths = itertools.repeat(1) if script.FAULT == "slow_environment" else itertools.cycle(ROLLOUTS)
script.began()
for step in range(0, script.STEPS, STEPS_IN_ROUND):
    rollout = torch.empty(8, script.WIDTH)
    if rank == ACTOR:
        rollout = generate(reset_environment(step), next(lengths) * TOKENS_IN_STEP)
    dist.broadcast(rollout, ACTOR)
    for _ in range(STEPS_IN_ROUND if rank != ACTOR else 0):
        model(rollout + rank).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for weight in policy.parameters():
        dist.broadcast(weight.detach(), 0)
script.leave_digest(rank, policy.parameters())
dist.destroy_process_group()
