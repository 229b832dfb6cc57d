"""One rank of a job that uses the trainer, and writes down what it saw: trainer_job.py SCRIPT cuda|cpu."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from installation import SITE

# Last, so that this Python's own numpy and torch are used.
sys.path += [str(SITE), str(Path(__file__).resolve().parents[1])]
import ccld_dcp as dcp
from dcp_models import gradient_error, peak_bytes, plain_backward, samples, seeded, train, wrapped
from dcp_ranks import compare

RANK, DEVICE, CACHE = int(os.environ["RANK"]), torch.device(sys.argv[2]), Path("profiles")
ON_GPU = DEVICE.type == "cuda"
HEADS, LONGEST = (128, 8192) if ON_GPU else (8, 1024)
# What the limit leaves for a pass: twice what the shortest sample needs, and under a third of what the longest would.
ROOM = 1400 * HEADS * LONGEST
MASKS = [{"is_causal": True}, {"is_causal": True, "window": LONGEST // 8}] * 4


def build():
    return seeded(heads=HEADS, key_heads=HEADS // 4, masks=MASKS).to(DEVICE)


def peak_and_seconds(model, step):
    def timed():
        torch.get_device_module(DEVICE).synchronize()
        started = time.perf_counter()
        train(model, step)
        torch.get_device_module(DEVICE).synchronize()
        return time.perf_counter() - started

    seconds = statistics.median(timed() for _ in range(3))
    model.zero_grad(set_to_none=False)
    if not ON_GPU:
        return peak_bytes(lambda: train(model, step)), seconds
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    train(model, step)
    return torch.cuda.max_memory_allocated() - before, seconds


def state(model):
    generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if ON_GPU else [])]
    return [tensor.to("cpu", copy=True) for tensor in (*model.parameters(), *generators)]


def reference_backward(model, dataset, sample_ids):
    placed = [{name: field.to(DEVICE) for name, field in sample.items()} for sample in dataset]
    with DEVICE:
        return plain_backward(model, placed, sample_ids)


def alone():
    model, dataset = build(), samples([LONGEST // 8, LONGEST // 2, LONGEST])
    limit, before = 4 * sum(parameter.nbytes for parameter in model.parameters()) + ROOM, state(model)
    steps = dcp.prepare(model, memory_limit=limit, cache_dir=CACHE).steps(dataset, tokens_per_step=1, num_workers=1)
    result = {"untouched": all(map(torch.equal, before, state(model))), "room": ROOM, "steps": []}
    reference = build()
    for step in steps:
        peak, seconds = peak_and_seconds(model, step)
        reference.zero_grad()
        reference_backward(reference, dataset, step.sample_ids)
        (one,) = step.plan.placements
        seen = {"tokens": one.tokens, "recomputed": one.recomputed_layers, "planned_s": one.seconds, "seconds": seconds}
        result["steps"].append(seen | {"peak": peak, "error": gradient_error(model, reference)})
    return result


def shared():
    dist.init_process_group("nccl" if ON_GPU else "gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=2)
    errors, dataset = {}, samples([200, 3, 40, 90, 17, 150, 8])
    for how in ("ddp", "fsdp", "fsdp_gathered"):
        model, reference = wrapped(seeded().to(DEVICE), how), seeded().to(DEVICE)
        run = dcp.prepare(model, max_tokens_per_rank=100, cache_dir=CACHE)
        errors[how] = compare(run, model, reference, dataset, 300, reference_backward)["gradient"]
    dist.destroy_process_group()
    return errors


Path(f"result-{RANK}.json").write_text(json.dumps(globals()[sys.argv[1]]()))
