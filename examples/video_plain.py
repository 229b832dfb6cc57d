"""A spatial-temporal Transformer that denoises made-up clips: video_plain.py, and with the trainer video_dcp.py.

Run either with `torchrun --nproc-per-node 2`.
"""

import random
import time

import torch
import torch.distributed as dist
from torch import nn

CHANNELS, WIDTH, HEADS, LAYERS = 8, 64, 4, 2
FRAMES, PATCHES = (1, 1, 1, 1, 4, 16), (16, 36, 64)


class Block(nn.Module):
    """Attends across frames, along axis 0 of (frames, patches), or within each frame, along axis 1."""

    def __init__(self, axis):
        super().__init__()
        self.axis = axis
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states, grid):
        query, key, value = self.qkv(states).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        lines = [tensor.unflatten(2, grid).movedim(2 + self.axis, 3) for tensor in (query, key, value)]
        attended = nn.functional.scaled_dot_product_attention(*lines).movedim(3, 2 + self.axis).flatten(2, 3)
        states = states + self.out(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Linear(CHANNELS, WIDTH), nn.Linear(WIDTH, CHANNELS)
        self.frame, self.place = nn.Embedding(max(FRAMES), WIDTH), nn.Embedding(max(PATCHES), WIDTH)
        self.blocks = nn.ModuleList(Block(axis) for _ in range(LAYERS) for axis in (1, 0))

    def forward(self, noisy, noise, position_ids, grid=None):
        states = self.patches(noisy) + self.frame(position_ids[..., 0]) + self.place(position_ids[..., 1])
        for block in self.blocks:
            states = block(states, grid)
        return (self.head(states) - noise).square().mean(-1).mean()


class Clips(torch.utils.data.Dataset):
    """Each shows one colour, under new noise each time it is read. A token is a patch of a frame."""

    def __init__(self, count):
        self.grids = [(random.choice(FRAMES), random.choice(PATCHES)) for _ in range(count)]

    def __len__(self):
        return len(self.grids)

    def __getitem__(self, index):
        grid = self.grids[index]
        places = torch.cartesian_prod(*map(torch.arange, grid))
        noise = torch.randn(len(places), CHANNELS)
        return {"noisy": torch.rand(CHANNELS) + noise, "noise": noise, "position_ids": places, "grid": grid}


dist.init_process_group("gloo")
torch.manual_seed(0)
random.seed(0)
dataset = Clips(160)
model = nn.parallel.DistributedDataParallel(Denoiser())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for sample in torch.utils.data.DataLoader(dataset, sampler=torch.utils.data.DistributedSampler(dataset)):
    loss = model(**sample)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"loss {loss:.3f}", flush=True)

dist.destroy_process_group()
time.sleep(0.5)  # on a busy machine, PyTorch aborts if Python shuts down before gloo's threads have
