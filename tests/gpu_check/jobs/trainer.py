"""One rank of a job that uses the trainer, and writes down what it saw: trainer.py SCRIPT."""

import os
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from rank import DEVICE, SMALL, join, run, seconds_of
from torch import nn

# Last, so that this Python's own numpy and torch are used.
sys.path += [os.environ["GPU_CHECK_SITE"], str(Path(__file__).resolve().parents[2])]
import ccld_dcp as dcp
from support.trainer.dcp_models import Tiny, gradient_error, plain_backward, samples, seeded, train, wrapped
from support.trainer.dcp_ranks import compare

CACHE = Path("profiles")
HEADS, LONGEST = (8, 256) if SMALL else (128, 8192)
# What the limit leaves for a pass: twice what the shortest sample needs, and under a third of what the longest would.
# The stand-in's attention keeps every score, and so needs more.
ROOM = (3600 if SMALL else 1400) * HEADS * LONGEST
MASKS = [{"is_causal": True}, {"is_causal": True, "window": LONGEST // 8}] * 4


def build() -> nn.Module:
    return seeded(Tiny, heads=HEADS, key_heads=HEADS // 4, masks=MASKS).to(DEVICE)


def peak_and_seconds(model: nn.Module, step: Any) -> tuple[int, float]:
    seconds = statistics.median(seconds_of(lambda: train(model, step)) for _ in range(3))
    model.zero_grad(set_to_none=False)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    train(model, step)
    return torch.cuda.max_memory_allocated() - before, seconds


def state(model: nn.Module) -> list[torch.Tensor]:
    generators = [torch.get_rng_state(), torch.cuda.get_rng_state()]
    return [tensor.to("cpu", copy=True) for tensor in (*model.parameters(), *generators)]


def reference_backward(model: nn.Module, dataset: list[dict[str, torch.Tensor]], sample_ids: list[int]) -> Any:
    placed = [{name: field.to(DEVICE) for name, field in sample.items()} for sample in dataset]
    with DEVICE:
        return plain_backward(model, placed, sample_ids)


def alone() -> dict[str, Any]:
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


def shared() -> dict[str, float]:
    join()
    errors, dataset = {}, samples([200, 3, 40, 90, 17, 150, 8])
    for how in ("ddp", "fsdp", "fsdp_gathered"):
        model, reference = wrapped(seeded(Tiny).to(DEVICE), how), seeded(Tiny).to(DEVICE)
        prepared = dcp.prepare(model, max_tokens_per_rank=100, cache_dir=CACHE)
        errors[how] = compare(prepared, model, reference, dataset, 300, reference_backward)["gradient"]
    return errors


run(alone, shared)
