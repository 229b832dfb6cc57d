"""Hugging Face Trainer on Accelerate, with evaluation, checkpoints, loader workers and gradient accumulation.

It uses a GPU if there is one. Faults: a loader worker blocks, or is killed.
"""

import os
import signal

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from support.frameworks import script

RANK = int(os.environ["RANK"])
TOKENS, LENGTH, BATCH, ACCUMULATION = 64, 8, 2, 2
STEPS_BETWEEN_SAVES = 30


class Shards(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples, self.read = samples, 0

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        tokens = self.read_shard(index)
        return {"input_ids": tokens, "labels": tokens}

    def read_shard(self, index):
        step, self.read = self.read // (BATCH * ACCUMULATION), self.read + 1
        if script.strikes("worker_blocks", RANK, step):
            script.NEVER.wait()
        if script.strikes("worker_killed", RANK, step):
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.randint(TOKENS, (LENGTH,), generator=torch.Generator().manual_seed(index))


class PacedTrainer(Trainer):
    def compute_loss(self, *arguments, **options):
        script.compute(1 / ACCUMULATION)
        return super().compute_loss(*arguments, **options)


on_gpu = torch.cuda.is_available()
arguments = TrainingArguments(
    script.FOLDER / "checkpoints",
    use_cpu=not on_gpu,
    ddp_backend="nccl" if on_gpu else "gloo",
    max_steps=script.STEPS,
    per_device_train_batch_size=BATCH,
    per_device_eval_batch_size=BATCH,
    gradient_accumulation_steps=ACCUMULATION,
    dataloader_num_workers=1,
    eval_strategy="steps",
    eval_steps=STEPS_BETWEEN_SAVES,
    save_steps=STEPS_BETWEEN_SAVES,
    save_total_limit=1,
    logging_steps=10,
    report_to=[],
    disable_tqdm=True,
)
torch.manual_seed(0)
shape = {"vocab_size": TOKENS, "n_positions": LENGTH, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
training = Shards(script.STEPS * script.RANKS * BATCH * ACCUMULATION)
trainer = PacedTrainer(model, arguments, train_dataset=training, eval_dataset=Shards(25))  # it does not divide evenly
script.began()
trainer.train()
script.leave_digest(RANK, model.parameters())
trainer.accelerator.end_training()
