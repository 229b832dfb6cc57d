"""FSDP2 over pairs of tensor-parallel ranks, with gradient clipping.

Faults: a rank blocks in the middle of its forward pass, or slows down.
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support.frameworks import script

BLOCKS = 2


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = script.network()

    def forward(self, hidden, step):
        self.attend(step)
        return hidden + self.mlp(hidden)

    def attend(self, step):
        script.compute(script.slowness(rank, step) / BLOCKS)
        if script.strikes("blocks", rank, step):
            script.NEVER.wait()


class Stack(torch.nn.ModuleList):
    def forward(self, hidden, step):
        for block in self:
            hidden = block(hidden, step)
        return hidden


dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (script.RANKS // 2, 2), mesh_dim_names=("data", "tensor"))
model = Stack(Block() for _ in range(BLOCKS))
for block in model:
    parallelize_module(block.mlp, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(block, mesh=mesh["data"])
fully_shard(model, mesh=mesh["data"])
optimizer = torch.optim.AdamW(model.parameters())
script.began()
for step in range(script.STEPS):
    model(script.batch(mesh["data"].get_local_rank(), step), step).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
script.leave_digest(rank, model.parameters())
dist.destroy_process_group()
