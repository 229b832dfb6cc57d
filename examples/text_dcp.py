"""A causal Transformer on made-up text of very uneven lengths: text_plain.py, and with the trainer text_dcp.py.

Run either with `torchrun --nproc-per-node 2`.
"""

import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import ccld_dcp as dcp

VOCABULARY, WIDTH, HEADS, LAYERS, LONGEST = 256, 64, 4, 4, 1024


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states):
        query, key, value = self.qkv(states).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = dcp.attention(query, key, value, is_causal=True)
        states = states + self.out(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, input_ids, labels, position_ids):
        logits = self.head(self.blocks(self.words(input_ids) + self.positions(position_ids)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def counting(length):
    text = (torch.randint(VOCABULARY, ()) + torch.arange(length + 1)) % VOCABULARY
    return {"input_ids": text[:-1], "labels": text[1:]}


dist.init_process_group("gloo")
torch.manual_seed(0)
dataset = [counting(int(length)) for length in torch.empty(200).log_normal_(4, 1.2).clamp(1, LONGEST)]
model = nn.parallel.DistributedDataParallel(Transformer())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in dcp.prepare(model, max_tokens_per_rank=768).steps(dataset, tokens_per_step=2048):
    for batch in step:
        batch.backward(model(**batch.inputs))
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"loss {step.loss:.3f}", flush=True)

dist.destroy_process_group()
time.sleep(0.5)  # on a busy machine, PyTorch aborts if Python shuts down before gloo's threads have
