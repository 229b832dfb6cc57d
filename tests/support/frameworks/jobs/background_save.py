"""DDP that saves with `async_save`, on a `thread` or in a `process`. Rank 1's storage takes as long as 80 steps.

Faults, which strike during a save: a rank blocks as it loads a batch, or is killed.
"""

import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.nn.parallel import DistributedDataParallel

from support.frameworks import script

FIRST_SAVE, STEPS_BETWEEN_SAVES, STEPS_IN_SLOW_UPLOAD = 30, 200, 80


class Bucket(checkpoint.FileSystemWriter):
    def write_data(self, plan, planner):
        if dist.get_rank() == 1:
            script.compute(STEPS_IN_SLOW_UPLOAD)
        return super().write_data(plan, planner)


def load_batch(rank, step):
    if script.strikes("blocks", rank, step):
        script.NEVER.wait()
    if script.strikes("killed", rank, step):
        os.kill(os.getpid(), signal.SIGKILL)
    return script.batch(rank, step)


def train(saver):
    dist.init_process_group("gloo")
    rank, savers = dist.get_rank(), dist.new_group(backend="gloo")
    model = DistributedDataParallel(script.network())
    optimizer = torch.optim.AdamW(model.parameters())
    saving = None
    script.began()
    for step in range(script.STEPS):
        script.compute()
        model(load_batch(rank, step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % STEPS_BETWEEN_SAVES == FIRST_SAVE:
            if saving:
                saving.result()
            saving = checkpoint.async_save(
                model.state_dict(),
                storage_writer=Bucket(script.FOLDER / f"step-{step}"),
                process_group=savers,
                async_checkpointer_type=saver,
            )
    if saving:
        saving.result()
    script.leave_digest(rank, model.parameters())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":  # a saver process imports this file
    train(AsyncCheckpointerType(sys.argv[1]))
