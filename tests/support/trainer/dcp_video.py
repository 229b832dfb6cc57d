"""The video example against its plain version, which shares no code with the trainer."""

import random
import runpy

import torch

import ccld_dcp as dcp
from support.paths import ROOT
from support.trainer.dcp_models import gradient_error, seeded, train, wrapped

PER_SAMPLE = ["caption", "time_step"]


def example(version):
    return runpy.run_path(str(ROOT / "examples" / f"video_{version}.py"))


def clips(grids):
    random.seed(0)
    dataset = seeded(example("plain")["Clips"], count=len(grids))
    dataset.grids = grids
    return [dataset[index] for index in range(len(grids))]


def plain_backward(model, dataset, sample_ids):
    chosen = [torch.utils.data.default_collate([dataset[index]]) for index in sample_ids]
    loss = sum(model(**sample) for sample in chosen) / sum(sample["noise"].shape[1] for sample in chosen)
    loss.backward()
    return loss.item()


def errors(how):
    """The worst errors in the gradients and the loss, and the most ranks and the most samples of a pass."""
    model, reference = wrapped(seeded(example("dcp")["Denoiser"]), how), seeded(example("plain")["Denoiser"])
    dataset = clips([(7, 9), (1, 4), (1, 4), (3, 4), (2, 9), (1, 9), (4, 2), (1, 4), (5, 9), (1, 16)])
    found = []
    for step in dcp.prepare(model, per_sample=PER_SAMPLE, max_tokens_per_rank=40).steps(dataset, tokens_per_step=100):
        train(model, step)
        loss = abs(plain_backward(reference, dataset, step.sample_ids) / step.loss - 1)
        found += [
            (gradient_error(model, reference), loss, len(one.ranks), len(one.sample_ids))
            for one in step.plan.placements
        ]
        model.zero_grad()
        reference.zero_grad()
    return torch.tensor(found).amax(0).tolist()


def under_each_wrapper():
    return {how: errors(how) for how in ("ddp", "fsdp", "fsdp_gathered")}
