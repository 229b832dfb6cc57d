"""One rank of a plain GPU job: training.py KIND. It runs for ever, or for STEPS steps.

Its layers are small, so the GPU's time is paced by `torch.cuda._sleep`, with a little jitter. The host runs ahead, and
waits for the GPU only to log. Files in the working directory, named FAULT-RANK, strike that rank.
"""

import ctypes
import itertools
import os
import random
import sys
import time
import types
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

RANK, SIZE, DEVICE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.device("cuda", 0)
WIDTH, BATCH, LAYERS, MICROBATCHES = 256, 8, 3, 3
COMPUTE_S, JITTER, LOG_EVERY = 0.2, 0.01, 3
CYCLES_PER_S = torch.cuda.get_device_properties(DEVICE).clock_rate * 1000
jitter, slowness = random.Random(RANK), 1.0


def compute(seconds):
    torch.cuda._sleep(int(seconds * slowness * jitter.gauss(1, JITTER) * CYCLES_PER_S))


class Pace(torch.autograd.Function):
    @staticmethod
    def forward(context, values, seconds):
        context.seconds = seconds
        compute(seconds / 3)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        compute(context.seconds * 2 / 3)
        return gradient, None


class Layer(nn.Module):
    def __init__(self, seconds=COMPUTE_S / LAYERS):
        super().__init__()
        self.linear, self.seconds = nn.Linear(WIDTH, WIDTH), seconds

    def forward(self, values):
        return Pace.apply(self.linear(values).tanh(), self.seconds)


class Exchange(torch.autograd.Function):
    """Rank r's expert gets r + 1 tokens from every rank, so the shares are uneven."""

    @staticmethod
    def forward(context, tokens, received, sent):
        context.splits = sent, received
        result = tokens.new_empty(sum(received), WIDTH)
        dist.all_to_all_single(result, tokens.contiguous(), received, sent)
        return result

    @staticmethod
    def backward(context, gradient):
        return Exchange.apply(gradient, *context.splits), None, None


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.expert = Layer(COMPUTE_S / 4), Layer(COMPUTE_S / 4)
        self.sent, self.received = [16 * (rank + 1) for rank in range(SIZE)], [16 * (RANK + 1)] * SIZE

    def forward(self, tokens):
        routed = Exchange.apply(self.dense(tokens), self.received, self.sent)
        return Exchange.apply(self.expert(routed), self.sent, self.received)


def layers():
    return nn.Sequential(*(Layer() for _ in range(LAYERS))).to(DEVICE)


def stepping(model, rows=BATCH):
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(rows, WIDTH).to(DEVICE)

    def step():
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ddp():
    model = layers()
    model.register_buffer("statistics", torch.zeros(16, device=DEVICE))  # broadcast before each forward pass
    return stepping(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.25))


def fsdp2():
    model = layers()
    for layer in model:
        fully_shard(layer)
    return stepping(fully_shard(model))


def all_to_all():
    model = nn.Sequential(Experts(), Experts()).to(DEVICE)
    return stepping(model, sum(model[0].sent))


def pipeline():
    layer = Layer(COMPUTE_S / (MICROBATCHES + SIZE - 1)).to(DEVICE)
    schedule = Schedule1F1B(PipelineStage(layer, RANK, SIZE, DEVICE), MICROBATCHES, nn.functional.mse_loss)
    optimizer, inputs = torch.optim.SGD(layer.parameters(), lr=0.01), torch.randn(MICROBATCHES * 64, WIDTH).to(DEVICE)

    def step():
        schedule.step(*[inputs] * (RANK == 0), **({"target": inputs} if RANK == SIZE - 1 else {}))
        optimizer.step()
        optimizer.zero_grad()
        return layer.linear.bias[0]

    return step


def graph():
    """It steps no optimizer, and computes both inside its graph and between replays."""
    total, captured = torch.zeros(WIDTH * WIDTH, device=DEVICE), torch.cuda.CUDAGraph()
    dist.all_reduce(total)
    with torch.cuda.graph(captured):
        for _ in range(2):
            compute(COMPUTE_S / 10)
            dist.all_reduce(total)

    def step():
        compute(COMPUTE_S * 4 / 5)
        captured.replay()
        return total[0]

    step.close = captured.reset  # destroying a communicator waits for its graphs to go
    return step


def two_groups():
    """Ranks 0 and 1 share each layer by functional collectives, and all ranks share the gradients."""
    pair, model = dist.new_group([0, 1]), layers()

    def share(_layer, _inputs, output):
        if RANK < 2:
            functional.wait_tensor(functional.all_reduce(output.detach(), "sum", pair))

    for layer in model:
        layer.register_forward_hook(share)
    return stepping(nn.parallel.DistributedDataParallel(model))


def bypass():
    """Rank 1 needs rank 2, and waits for it in a kernel of its own, as DeepEP does. Rank 0 waits for rank 1 in NCCL."""
    sys.modules["deep_ep"] = types.ModuleType("deep_ep")
    pair, total = dist.new_group([0, 1]), torch.zeros(WIDTH, device=DEVICE)

    def step():
        compute(COMPUTE_S)
        while RANK == 1 and os.path.exists("stall-2"):
            compute(0.5)
            torch.cuda.synchronize()
        if RANK < 2:
            dist.all_reduce(total, group=pair)
        return total[0]

    return step


def strikes(fault):
    return os.path.exists(f"{fault}-{RANK}")


def load_batch():
    while strikes("stall"):
        time.sleep(0.05)
    if strikes("gil"):
        ctypes.PyDLL(None).sleep(3600)


def main():
    global slowness
    torch.manual_seed(0)
    torch.optim.SGD([torch.zeros(1, device=DEVICE)])  # its first use imports for seconds
    # All at once, since ccld rightly reports a rank that takes seconds longer to start.
    Path(f"ready-{RANK}").touch()
    while not all(os.path.exists(f"ready-{rank}") for rank in range(SIZE)):
        time.sleep(0.05)
    timeout = timedelta(seconds=float(os.environ.get("TIMEOUT_S", 600)))
    dist.init_process_group(os.environ.get("BACKEND", "nccl"), timeout=timeout)
    step, stuck = globals()[sys.argv[1]](), False
    for number in itertools.count(1):
        slowness = 1.1 if strikes("slow") else 1.0
        load_batch()
        if strikes("kernel") and not stuck:
            stuck = True
            torch.cuda._sleep(3600 * CYCLES_PER_S)
        loss = step()
        if number % LOG_EVERY == 0:
            print(f"step {number}: {loss.item():.6f}", flush=True)
        if number == int(os.environ.get("STEPS", 0)):
            break
    getattr(step, "close", lambda: None)()
    dist.destroy_process_group()


main()
