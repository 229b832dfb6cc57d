"""Puts each of two ranks' GPUs in a known state, and moves on when a file named after that state appears."""

import ctypes
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing


def hold(state, rank):
    os.write(1, f"rank {rank} is {state}\n".encode())
    while not Path(state).exists():
        time.sleep(0.02)


def main(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    gpu = torch.cuda.get_device_properties(rank)
    os.write(1, f"rank {rank} has GPU-{gpu.uuid} {gpu.pci_bus_id} {os.getpid()}\n".encode())
    values = torch.ones(4, device="cuda")
    dist.all_reduce(values)

    if rank == 0:
        dist.all_reduce(values)
    hold("late", rank)
    if rank == 1:
        dist.all_reduce(values)
    assert values.tolist() == [4] * 4
    dist.destroy_process_group()

    if rank == 1:  # its kernel is queued behind a host function that never returns
        ctypes.CDLL("libcuda.so.1").cudaLaunchHostFunc(None, ctypes.CDLL(None).pause, None)
    torch.cuda._sleep(10**12)
    hold("queued", rank)
    os._exit(0)  # PyTorch would wait for the device


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
