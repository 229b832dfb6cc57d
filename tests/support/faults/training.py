"""The healthy part of a rank's script. Ranks outnumber cores, so a jittered sleep stands for computation."""

import importlib
import itertools
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

PACE_S = float(os.environ.get("PACE_S", "0.05"))
WIDTH = 16


def start_together(*modules):
    """Waits until every rank has done its imports, so that a starved start is not taken for a late rank."""
    for module in modules:
        importlib.import_module(module)
    meet(f"ready-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}")


def meet(name):
    """A barrier that ccld cannot see."""
    folder = Path(sys.argv[0]).with_suffix(f".{name}")
    folder.mkdir(exist_ok=True)
    (folder / os.environ["RANK"]).touch()
    while len(os.listdir(folder)) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)


def compute(steps=1):
    time.sleep(steps * PACE_S * random.uniform(0.9, 1.1))


def steps(count=None):
    for step in itertools.islice(itertools.count(), count):
        compute()
        yield step


def trainer(layout):
    """Its `replicas` is the data-parallel group, and `train` does one step."""
    return {"flat": Flat, "ddp": Replicated, "grid": Grid}[layout.model](layout)


class Flat:
    def __init__(self, layout):
        self.replicas = dist.group.WORLD

    def train(self, backward=True):
        if backward:
            dist.all_reduce(torch.ones(WIDTH))


class Replicated:
    def __init__(self, layout):
        self.replicas = dist.group.WORLD
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH, WIDTH))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def train(self, backward=True, batch=8):
        loss = self.model(torch.randn(batch, WIDTH)).square().mean()
        if backward:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


class Grid:
    """The communication of a Megatron step, with one microbatch."""

    def __init__(self, layout):
        rank = dist.get_rank()
        self.shards, self.replicas = (
            dist.new_subgroups_by_enumeration(layout.groups(axis), group_desc=name)[0]
            for axis, name in enumerate(("tensor", "data"))
        )
        shard, replica, stage = layout.place(rank)
        self._before = layout.rank(shard, replica, stage - 1) if stage else None
        self._after = layout.rank(shard, replica, stage + 1) if stage + 1 < layout.pipeline else None
        self._weight = torch.nn.Parameter(torch.zeros(WIDTH))
        self._optimizer = torch.optim.SGD([self._weight], lr=0.01)

    def train(self):
        self._pass(self._before, self._after)
        self._weight.grad = self._pass(self._after, self._before)
        if self.replicas.size() > 1:
            dist.all_reduce(self._weight.grad, group=self.replicas)
        self._optimizer.step()

    def _pass(self, source, target):
        values = torch.ones(WIDTH)
        if source is not None:
            dist.recv(values, source)
        if self.shards.size() > 1:
            dist.all_reduce(values, group=self.shards)
        if target is not None:
            dist.send(values, target)
        return values
