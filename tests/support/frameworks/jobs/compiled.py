"""DDP under torch.compile, with a compiled collective. Halfway, a new shape makes the last rank alone compile again.

Faults: a rank slows down, or skips a batch whose loss is NaN.
"""

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed._functional_collectives import all_reduce
from torch.nn.parallel import DistributedDataParallel

from support.frameworks import script


class Residual(torch.nn.Module):
    """Dynamo would skip a model that has only PyTorch's own code."""

    def __init__(self):
        super().__init__()
        self.layers = script.network()

    def forward(self, hidden):
        return self.layers(hidden) + hidden.sin()


@torch.compile(fullgraph=True, backend="aot_eager")
def mean_over_ranks(value):
    return all_reduce(value, "sum", dist.group.WORLD) / script.RANKS


dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.compile(DistributedDataParallel(Residual()), dynamic=False)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(script.STEPS):
    is_short = (rank, step) == (script.RANKS - 1, script.STEPS // 2)
    samples = script.batch(rank, step, rows=5 if is_short else 8)
    script.compute(script.slowness(rank, step))
    loss = torch.nn.functional.mse_loss(model(samples), samples)
    if script.strikes("nan", rank, step):
        loss = loss * torch.nan
    if not loss.isfinite():
        continue
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    mean_over_ranks(loss.detach()).item()
    if step == 0:
        script.began()
assert counters["inductor"], "nothing was compiled"
# With the count of graphs, so that a graph break or a recompilation that ccld caused would change the result.
script.leave_digest(rank, [*model.parameters(), torch.tensor(counters["stats"]["unique_graphs"])])
dist.barrier()
dist.destroy_process_group()
