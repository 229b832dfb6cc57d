"""One rank of a plain torch.distributed job, which knows nothing of ccld: job.py SCRIPT cuda|cpu.

The ranks and the check signal to each other with files in the working directory.
"""

import faulthandler
import itertools
import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

RANK, SIZE, DEVICE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.device(sys.argv[2], 0)
ON_GPU = DEVICE.type == "cuda"
FAULTY = RANK == SIZE - 1
WIDTH, BATCH = (512, 4096) if ON_GPU else (128, 32)
# Ranks take turns on the GPU, some milliseconds each. Beside this wait for data, that makes neither a straggler.
LOADING_S = 0.1
STEPS, FAULTY_STEP = 80, 30
# Longer than ccld's patience, so that an operation that it wrongly holds to be open becomes a verdict.
REST_S = 8
TIMED_S = 3


def await_files(*names: str) -> None:
    while not all(map(os.path.exists, names)):
        time.sleep(0.05)


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def join(*, eagerly: bool = False) -> None:
    """All at once, since ccld rightly reports a rank that takes seconds longer to start."""
    torch.zeros(1, device=DEVICE).tolist()
    Path(f"ready-{RANK}").touch()
    await_files(*(f"ready-{rank}" for rank in range(SIZE)))
    # Given the device, PyTorch makes NCCL's communicator at once, and splits it for each new group.
    device = {"device_id": DEVICE} if eagerly and ON_GPU else {}
    store = f"file://{os.getcwd()}/store"
    dist.init_process_group("nccl" if ON_GPU else "gloo", store, rank=RANK, world_size=SIZE, **device)


class Trainer:
    def __init__(self, *, eagerly: bool = False) -> None:
        torch.manual_seed(RANK)
        self.model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
        self.model.to(DEVICE)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.inputs, self.targets = torch.randn(2, BATCH, WIDTH).to(DEVICE)
        self.step(0)  # loads the kernels
        join(eagerly=eagerly)
        self.model = nn.parallel.DistributedDataParallel(self.model)

    def step(self, loading_s: float = LOADING_S) -> float:
        time.sleep(loading_s)
        loss = nn.functional.mse_loss(self.model(self.inputs), self.targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def filled(value: float, count: int = 1024) -> torch.Tensor:
    return torch.full((count,), float(value)).to(DEVICE)


def expect(tensor: torch.Tensor, values: list[float]) -> None:
    assert tensor.tolist() == values, f"wrong numbers: {tensor.cpu()}"


def healthy() -> dict[str, object]:
    trainer, losses = Trainer(eagerly=True), []
    metrics = dist.new_group(group_desc="metrics")
    for _ in range(STEPS):
        losses.append(trainer.step())
        total = filled(1, 1)
        dist.all_reduce(total, group=metrics)
        expect(total, [SIZE])
    dist.barrier()
    operations = sum(group._get_sequence_number_for_group() for group in (dist.group.WORLD, metrics))
    gradient_bytes = STEPS * sum(parameter.nbytes for parameter in trainer.model.parameters())
    return {"losses": losses, "operations": operations, "gradient_bytes": gradient_bytes}


def stalled() -> dict[str, object]:
    trainer = Trainer()
    for step in range(FAULTY_STEP + 20):
        if FAULTY and step == FAULTY_STEP:
            await_files("diagnosed")
        trainer.step()
    return {"operations": dist.group.WORLD._get_sequence_number_for_group()}


def mismatched() -> None:
    trainer = Trainer()
    for step in itertools.count():
        trainer.step()
        if FAULTY and step == FAULTY_STEP:
            dist.broadcast(filled(1), 0)
        else:
            dist.all_reduce(filled(1))


def late() -> None:
    trainer = Trainer()
    for step in itertools.count():
        trainer.step(LOADING_S * (3 if FAULTY and step >= FAULTY_STEP else 1))


def all_to_all() -> None:
    join()
    for turn in range(20):
        received, shared = filled(-1, 1024 * SIZE), filled(RANK)
        dist.all_to_all_single(received, filled(RANK, 1024 * SIZE))
        dist.broadcast(shared, turn % SIZE)
        expect(received, [rank for rank in range(SIZE) for _ in range(1024)])
        expect(shared, [turn % SIZE] * 1024)
    time.sleep(REST_S)


def graph() -> None:
    join()
    total = filled(1)

    def reduce() -> None:
        dist.all_reduce(total)

    reduce()  # NCCL connects at the first call, which must not be captured
    replay = reduce
    if ON_GPU:
        synchronize()
        captured = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call by PyTorch's watchdog thread would spoil the capture.
        with torch.cuda.graph(captured, capture_error_mode="thread_local"):
            reduce()
        replay = captured.replay
    for step in range(STEPS):
        time.sleep(LOADING_S)
        total.copy_(filled(step))
        (reduce if step % 20 == 10 else replay)()
        expect(total, [step * SIZE] * 1024)
    time.sleep(REST_S)
    if ON_GPU:
        captured.reset()  # destroying a communicator waits for its graphs to go


def timed() -> dict[str, object]:
    trainer = Trainer()

    def step_s(steps: int) -> float:
        times = [time.perf_counter()]
        for _ in range(steps):
            trainer.step(0)
            times.append(time.perf_counter())
        return statistics.median(after - before for before, after in itertools.pairwise(times))

    steps = filled(max(10, TIMED_S // step_s(20)), 1)
    dist.broadcast(steps, 0)
    return {"step_s": step_s(int(steps.item()))}


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # the log of a rank that hung then shows where
    result = globals()[sys.argv[1]]()
    synchronize()
    Path(f"result-{RANK}.json").write_text(json.dumps(result))
    await_files("leave")
    dist.destroy_process_group()


main()
