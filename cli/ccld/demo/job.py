"""The demo's job: an ordinary DDP training script that does not import ccld. A file tells it when to inject a fault."""

import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, LENGTH, WIDTH, BATCH = 32, 16, 32, 4
# Most of a step is a sleep in place of GPU work, so that four ranks fit on a laptop's cores.
PACE_S = 0.06
SLOW_FACTOR = 2.5


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, nhead=2, dim_feedforward=2 * WIDTH, dropout=0.0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, num_layers=2), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.places(torch.arange(LENGTH))
        hidden = self.layers(hidden, mask=nn.Transformer.generate_square_subsequent_mask(LENGTH), is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits


def load_batch(rank: int, orders: Path) -> torch.Tensor:
    """Return sequences of consecutive tokens. First stall or slow down, if the file `orders` says so for this rank."""
    while orders.read_text() == f"stall {rank}":
        time.sleep(0.05)
    slow = orders.read_text() == f"slow {rank}"
    time.sleep(PACE_S * random.uniform(0.95, 1.05) * (SLOW_FACTOR if slow else 1))
    return (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY


def train(folder: Path) -> None:
    dist.init_process_group("gloo")
    rank, orders = dist.get_rank(), folder / "orders"
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(Transformer())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    finished, step = torch.zeros(1), 0
    while not finished.item():
        tokens = load_batch(rank, orders)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if rank == 0 and (step == 1 or step % 40 == 0):
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)
            (folder / "training").touch()
        finished += orders.read_text() == "finish"
        dist.all_reduce(finished)
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]))
