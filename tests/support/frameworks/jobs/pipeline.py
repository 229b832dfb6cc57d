"""torch.distributed.pipelining with the 1F1B schedule, one stage a rank.

Faults: a stage slows down, or blocks.
"""

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from support.frameworks import script

MICROBATCHES = 4
# The last stage ends its last forward pass after so many of them.
PASSES_IN_STEP = MICROBATCHES + script.RANKS - 1


class Stage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.step = script.network(), 0

    def forward(self, hidden):
        script.compute(script.slowness(rank, self.step) / PASSES_IN_STEP)
        if script.strikes("blocks", rank, self.step):
            script.NEVER.wait()
        return self.layers(hidden)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = Stage()
stage = PipelineStage(model, rank, script.RANKS, torch.device("cpu"))
schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.AdamW(model.parameters())
script.began()
for step in range(script.STEPS):
    model.step, samples = step, script.batch(0, step)
    if stage.is_first:
        schedule.step(samples)
    else:
        schedule.step(target=samples if stage.is_last else None)
    optimizer.step()
    optimizer.zero_grad()
script.leave_digest(rank, model.parameters())
dist.barrier()
dist.destroy_process_group()
