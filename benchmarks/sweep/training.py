"""Trains one step on one of two gloo ranks through the public API, and compares it with the reference."""

import functools

import torch
import torch.distributed as dist

import ccld_dcp as dcp

from .reference import gradients_of, masked_loss

RANKS = 2
TOLERANCE = 1e-4  # relative, for the loss and for the whole gradient
# One parameter's error, relative to its own gradient. Some gradients are zero but for rounding, such as a key's bias,
# so each counts as at least this share of the whole.
PARAMETER_TOLERANCE, LEAST_SHARE = 1e-2, 1e-4


def train(reference, family, rank, folder, ddp):
    """Return the outcome and its detail. Any exception but a refusal is raised."""
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    model, samples = reference.model, reference.samples
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if ddp else model
    loss = functools.partial(masked_loss, wrapped) if family == "masked" else None
    lengths = [len(sample["input_ids"]) for sample in samples]
    try:
        run = dcp.prepare(wrapped, loss=loss, max_tokens_per_rank=max(lengths) * 2 // 3, cache_dir=folder)
        for step in run.steps(samples, tokens_per_step=sum(lengths)):
            for batch in step:
                batch.backward(loss(batch.inputs) if loss else wrapped(**batch.inputs).loss)
    except dcp.TrainerError as error:
        return "refused", str(error)
    passes = step.plan.placements
    if not (any(len(each.ranks) > 1 for each in passes) and any(len(each.sample_ids) > 1 for each in passes)):
        raise RuntimeError(f"The plan does not both cut and pack samples:\n{step.plan}")
    return _compare(reference, step.loss, gradients_of(model))


def _compare(reference, loss, gradients):
    sizes = {name: float(each.norm()) for name, each in reference.gradients.items()}
    errors = {name: float((gradients[name] - each).norm()) for name, each in reference.gradients.items()}
    size, error = (float(torch.tensor(list(each.values())).norm()) for each in (sizes, errors))
    shares = {name: errors[name] / max(sizes[name], LEAST_SHARE * size) for name in sizes}
    worst, loss_error = max(shares, key=shares.get), abs(loss / reference.loss - 1)
    exact = loss_error <= TOLERANCE and error <= TOLERANCE * size and shares[worst] <= PARAMETER_TOLERANCE
    detail = f"errors: loss {loss_error:.0e}, gradient {error / size:.0e}, {worst} {shares[worst]:.0e}"
    return "exact" if exact else "wrong", detail
