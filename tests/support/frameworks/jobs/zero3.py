"""DeepSpeed ZeRO-3, with a text tower and an image tower. It saves a checkpoint now and then.

Faults: all ranks wait for a stale build lock before they join, or one rank's batch has no image.
"""

import deepspeed
import torch
from torch.utils.file_baton import FileBaton

from support.frameworks import script

STEPS_BETWEEN_SAVES = 50
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000},
}


class TwoTowers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.image = script.network()
        self.text = torch.nn.Linear(script.WIDTH, script.WIDTH)
        self.head = torch.nn.Linear(script.WIDTH, 1)

    def forward(self, text, image):
        script.compute()
        hidden = self.text(text)
        if image is not None:
            hidden = hidden + self.image(image)
        return self.head(hidden).square().mean()


def build_extension():
    lock = script.FOLDER / "lock"
    lock.touch()  # as a killed job leaves it
    FileBaton(str(lock)).wait()


if script.FAULT == "stale_lock":
    build_extension()
# DeepSpeed would compile its own all-reduce for CPUs, which takes minutes and bypasses torch.distributed.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
rank = torch.distributed.get_rank()
model = TwoTowers()
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=CONFIG)
script.began()
for step in range(1, script.STEPS + 1):
    text = script.batch(rank, step)
    image = None if script.strikes("no_image", rank, step) else text.flip(0)
    engine.backward(engine(text, image))
    engine.step()
    if step % STEPS_BETWEEN_SAVES == 0:
        engine.save_checkpoint(script.FOLDER / "checkpoints", "latest-step")
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    script.leave_digest(rank, model.parameters())
torch.distributed.destroy_process_group()
