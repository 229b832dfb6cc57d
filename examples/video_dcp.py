"""A text-to-video Transformer that denoises made-up clips: video_plain.py, and with the trainer video_dcp.py.

Run either with `torchrun --nproc-per-node 2`.
"""

import random
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import ccld_dcp as dcp

CHANNELS, WIDTH, HEADS, LAYERS = 8, 64, 4, 2
FRAMES, PATCHES = (1, 1, 1, 1, 4, 16), (16, 36, 64)
WORDS, CAPTION, PADDING = 12, 6, 0
COLOURS = torch.linspace(0, 40, WORDS * CHANNELS).sin().view(WORDS, CHANNELS)  # that each word stands for


def heads(states, parts):
    return states.unflatten(-1, (parts, HEADS, -1)).permute(2, 0, 3, 1, 4)


class Block(nn.Module):
    """Attends across frames (axis 0 of the grid) or within each frame (axis 1), and then to the caption."""

    def __init__(self, axis):
        super().__init__()
        self.axis = axis
        self.norm, self.modulation = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.asking, self.told = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.telling = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states, timing, words, mask, grid):
        scale, shift = dcp.spread(self.modulation(timing)).chunk(2, dim=-1)
        query, key, value = heads(self.qkv(self.norm(states) * (1 + scale) + shift), 3)
        attended = dcp.attention(query, key, value, axis=self.axis, grid=grid)
        states = states + self.out(attended.transpose(1, 2).flatten(2))
        (query,), (key, value) = heads(self.asking(states), 1), heads(self.telling(words), 2)
        attended = dcp.cross_attention(query, key, value, mask)
        states = states + self.told(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class Denoiser(nn.Module):
    """Returns the error of the predicted noise, summed over the tokens."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Linear(CHANNELS, WIDTH), nn.Linear(WIDTH, CHANNELS)
        self.frame, self.place = nn.Embedding(max(FRAMES), WIDTH), nn.Embedding(max(PATCHES), WIDTH)
        self.words, self.timing = nn.Embedding(WORDS, WIDTH), nn.Sequential(nn.Linear(1, WIDTH), nn.SiLU())
        self.blocks = nn.ModuleList(Block(axis) for _ in range(LAYERS) for axis in (1, 0))

    def forward(self, noisy, noise, position_ids, caption, time_step, grid=None):
        states = self.patches(noisy) + self.frame(position_ids[..., 0]) + self.place(position_ids[..., 1])
        timing, words, mask = self.timing(time_step[:, None]), self.words(caption), (caption != PADDING)[:, None, None]
        for block in self.blocks:
            states = block(states, timing, words, mask, grid)
        return (self.head(states) - noise).square().mean(-1).sum()


class Clips(torch.utils.data.Dataset):
    """Each shows the mix of its caption's colours, under new noise each time it is read. A token is a patch."""

    def __init__(self, count):
        self.grids = [(random.choice(FRAMES), random.choice(PATCHES)) for _ in range(count)]
        self.captions = [torch.randint(1, WORDS, (random.randint(1, CAPTION),)) for _ in range(count)]

    def __len__(self):
        return len(self.grids)

    def __getitem__(self, index):
        grid, caption = self.grids[index], self.captions[index]
        places = torch.cartesian_prod(*map(torch.arange, grid))
        noise, time_step = torch.randn(len(places), CHANNELS), 0.5 + torch.rand(()) / 2
        noisy = (1 - time_step) * COLOURS[caption].mean(0) + time_step * noise
        of_the_clip = {"caption": F.pad(caption, (0, CAPTION - len(caption)), value=PADDING), "time_step": time_step}
        return {"noisy": noisy, "noise": noise, "position_ids": places, "grid": grid, **of_the_clip}


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    random.seed(0)
    dataset = Clips(160)
    model = nn.parallel.DistributedDataParallel(Denoiser())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for step in dcp.prepare(model, per_sample=["caption", "time_step"]).steps(dataset, tokens_per_step=2048):
        for batch in step:
            batch.backward(model(**batch.inputs))
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"loss {step.loss:.3f}", flush=True)

    dist.destroy_process_group()
    time.sleep(0.5)  # on a busy machine, PyTorch aborts if Python shuts down before gloo's threads have


if __name__ == "__main__":
    main()
