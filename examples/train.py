"""A plain DDP script that has never heard of ccld, with faults to try it on.

ccld run -- torchrun --nproc-per-node 4 examples/train.py --slow 1
"""

import argparse
import random
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--pace", type=float, default=0.05, help="seconds of sleep a step, in place of a GPU's time")
parser.add_argument("--slow", type=int, metavar="RANK", help="this rank takes twice as long")
parser.add_argument("--stall", type=int, metavar="RANK", help="this rank stops for good")
parser.add_argument("--at", type=int, default=40, metavar="STEP", help="when the fault begins")
options = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
layers = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(options.steps):
    if step == options.at and rank in (options.slow, options.stall):
        print(f"rank {rank}: fault begins at {time.time():.2f}\n", end="", flush=True)
    if step == options.at and rank == options.stall:
        time.sleep(3600)
    time.sleep(options.pace * random.uniform(0.9, 1.1) * (2 if step >= options.at and rank == options.slow else 1))
    inputs = torch.randn(32, 64)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 10 == 0:
        print(f"step {step} loss {loss.item()!r}", flush=True)

dist.destroy_process_group()
# On a busy machine, PyTorch aborts if Python shuts down before gloo's threads have freed their last tensors.
time.sleep(0.5)
